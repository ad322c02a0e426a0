"""The checkpoint store. docs/store-format.md specifies what it keeps.

::

    api                        SHA1Store: always on the caller's side
      encoding, decoding       values as a manifest and buffers (everyday, pickles)
      files, splitting         files in and out, cut at tensor boundaries
      folders, listing         trees of those
      lineage                  which earlier block each new one succeeds
      transfers                buffers as blocks, hashed and compressed (codec, planes, differences)
      copying, bucket          push and pull; and replica, which does them for a master
    backend                    what it asks of a back end: blocks and records, never values
      local                    the operations, run in this process
      remote, server           the operations, run at the other end of a socket
    operations, intake         what a back end does
      storage                  the order of its writes
      index, database, packs   SQLite and the files of blocks
      catalog, repair          the same rows as a log, and a new index from that
"""

from asyncluster.store.api import SHA1Store

__all__ = ["SHA1Store"]
