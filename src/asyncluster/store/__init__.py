"""The checkpoint store. docs/store-format.md specifies what it keeps.

::

    api                        SHA1Store: always on the caller's side
      encoding, decoding       values as a manifest and buffers (arrays, pickles)
      files, splitting         files in and out, cut at tensor boundaries
      transfers                buffers as blocks, hashed and compressed on threads (codec, planes)
    backend                    what it asks of a back end: blocks and records, never values
      local                    the operations, run in this process
      remote, server           the operations, run at the other end of a socket
    operations, storage        what a back end does, and the order of its writes
      index, database, packs   SQLite and the files of blocks
"""

from asyncluster.store.api import SHA1Store

__all__ = ["SHA1Store"]
