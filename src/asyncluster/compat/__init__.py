"""For scripts that were written for other libraries: `parl` for PARL's xparl, `wgit` for fairscale's store.

Each is a layer over `asyncluster.sync`. The habits of those libraries live here, and nowhere else.
"""

__all__ = ["parl", "wgit"]
