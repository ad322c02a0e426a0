"""What ``import ray`` finds first under ``asyncluster run --ray``, which puts this folder on the path."""

import sys

from asyncluster.compat.ray import install

del sys.modules[__name__]
install()
