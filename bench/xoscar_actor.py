"""xoscar's actors need a base class, and a module that its processes can import."""

import xoscar
from workloads import Work


class XoscarWork(Work, xoscar.StatelessActor):  # stateless: without xoscar's lock around each call
    pass
