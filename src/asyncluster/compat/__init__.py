"""For scripts that were written for other libraries: Ray, PARL's xparl, and fairscale's store in `wgit`.

Each is a layer over `asyncluster.sync`. The habits of those libraries live here, and nowhere else.
"""

__all__ = ["parl", "ray", "wgit"]
