"""The checkpoint store. docs/store-format.md specifies what it keeps.

::

    front                      SHA1Store: always on the caller's side
      encoding, decoding       values as a manifest and buffers (arrays, pickles)
      files, splitting         files in and out, cut at tensor boundaries
      transfers                buffers as blocks, hashed and compressed on threads (codec, planes)
    backend                    what the front asks of a back end: blocks and records, never values
      local                    a desk in this process
      remote, server           a desk at the other end of a socket
    desk                       the back end's operations, and the order of their writes
      index, database, packs   SQLite and the files of blocks
"""

from asyncluster.store.front import SHA1Store

__all__ = ["SHA1Store"]
