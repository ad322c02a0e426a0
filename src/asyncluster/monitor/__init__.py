"""The monitor: a cluster's dashboard, snapshot and metrics over HTTP.

It keeps nothing of its own, and asks the master as a command would. So it is the same on the
master's loop and in a process of its own, where it outlasts a master that is started again.
"""

from asyncluster.monitor.routes import serve

__all__ = ["serve"]
