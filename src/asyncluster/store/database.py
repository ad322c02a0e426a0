"""The index's SQLite connection: creating it, choosing its journal, and transactions."""

import contextlib
import errno
import fcntl
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from asyncluster._runtime import forks
from asyncluster.errors import StoreError
from asyncluster.store import catalog, packs, schema
from asyncluster.store.schema import APPLICATION_ID, FORMAT_VERSION

FILE_NAME = "store.sqlite"
REPAIR = "run `asyncluster store repair` on it"
BUSY_SECONDS = 60.0
_SPARE_PAGES = 256  # free pages that the file keeps for reuse

# A write-ahead log needs memory that all users of the file share, so it is for these file systems only.
_LOCAL_FILE_SYSTEMS = frozenset(
    {"apfs", "bcachefs", "btrfs", "ext2", "ext3", "ext4", "f2fs", "hfs", "overlay", "tmpfs", "xfs", "zfs"}
)

_every: "weakref.WeakSet[Database]" = weakref.WeakSet()
_every_lock = threading.RLock()
_held_for_fork: "list[Database]" = []


class Database:
    """One connection for all threads, made when it is needed. Closing it is optional.

    Unless it ``may_create`` the store, a folder without one is an error.
    """

    def __init__(self, folder: Path) -> None:
        self.is_local = False  # known once it has been opened
        self.may_create = True
        self._connection: sqlite3.Connection | None = None
        self._has_log = False
        self._folder = folder
        self._file = folder / FILE_NAME
        self._lock = threading.RLock()
        self._inode = self.replacements = 0
        with _every_lock:
            _every.add(self)

    def __del__(self) -> None:
        if self._connection:
            self._connection.close()

    def close(self) -> None:
        with self._lock:
            connection, self._connection = self._connection, None
            if connection:
                connection.close()

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._lock, contextlib.ExitStack() as stack:
            try:
                connection = self._connect()
            except sqlite3.OperationalError as error:
                connection = stack.enter_context(contextlib.closing(self._connect_to_read(error)))
            with _transaction(connection, "BEGIN"):
                yield connection

    @contextlib.contextmanager
    def writing(self, *, is_freeing: bool = False) -> Iterator[sqlite3.Connection]:
        """A transaction that is durable once the block has ended. Without room for the catalog, only one
        that ``is_freeing`` goes through."""
        with self._writing_alone() as connection, _transaction(connection, "BEGIN IMMEDIATE"):
            schema.upgrade(connection)
            yield connection
            catalog.record(connection, self._folder, may_lag=is_freeing)

    def shrink(self, *, fully: bool = False) -> None:
        """Give the index's free pages back to the file system."""
        with self._lock:
            free_pages = self._connect().execute("PRAGMA freelist_count").fetchone()[0]
        if fully or free_pages > _SPARE_PAGES:
            with self._writing_alone() as connection:
                mode = "TRUNCATE" if fully else "PASSIVE"
                connection.executescript(f"PRAGMA incremental_vacuum; PRAGMA wal_checkpoint({mode})")

    def rewind_log(self) -> bool:
        """Have the next transaction write over the log instead of growing it. True if that is a gain."""
        with self._lock, contextlib.suppress(sqlite3.OperationalError):
            if self._connection:
                with self._writing_alone() as connection:
                    is_busy, pages, _ = connection.execute("PRAGMA wal_checkpoint(RESTART)").fetchone()
                return not is_busy and pages > 0
        return False

    @contextlib.contextmanager
    def _writing_alone(self) -> Iterator[sqlite3.Connection]:
        """Shut out every other connection's writes and checkpoints, which SQLite lets overlap.

        Up to 3.51.2 that overlap can lose commits. A commit may end in a checkpoint, after SQLite has
        let go of its own lock. The log is used on one machine only, where ``flock`` is sound.
        """
        with self._lock, contextlib.ExitStack() as stack:
            connection = self._connect()
            if self._has_log:
                stack.callback(os.close, folder := os.open(self._folder, os.O_RDONLY))
                wait_for_lock(folder)
            yield connection

    def _connect(self) -> sqlite3.Connection:
        if self._connection and self._inode != _inode(self._file):
            self.close()  # the folder was removed or replaced, and writes to the old file would vanish
        deadline = time.monotonic() + BUSY_SECONDS
        while not self._connection:
            try:
                self._connection = self._open()
                before, self._inode = self._inode, _inode(self._file)
                self.replacements += before != self._inode
            except sqlite3.OperationalError as error:
                # SQLite does not wait for the lock that changing the journal takes.
                if not is_error(error, sqlite3.SQLITE_BUSY) or time.monotonic() > deadline:
                    raise
                time.sleep(0.01)
        return self._connection

    def _open(self) -> sqlite3.Connection:
        if not self._file.exists():
            if not self.may_create:
                raise FileNotFoundError(
                    f"{FILE_NAME} has gone; put the folder back, or if the rest is there, {REPAIR}"
                )
            self._refuse_wgit_folder()
            packs.make_folder(self._folder)
        connection = _connection_to(self._file.as_uri() + ("" if self.may_create else "?mode=rw"))
        try:
            is_new = self._check_version(connection)
            connection.executescript(
                "PRAGMA synchronous = FULL; PRAGMA fullfsync = ON; PRAGMA secure_delete = OFF;"
                "PRAGMA wal_autocheckpoint = 256; PRAGMA journal_size_limit = 2097152;"
            )
            if is_new:
                connection.execute("PRAGMA auto_vacuum = INCREMENTAL")
            # A store that has once been opened over a network keeps the rollback journal everywhere.
            self.is_local = is_local(self._folder)
            if self.is_local and is_new:
                connection.execute("PRAGMA journal_mode = WAL").fetchone()
            elif not self.is_local or connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                connection.execute("PRAGMA journal_mode = TRUNCATE").fetchone()
            self._has_log = connection.execute("PRAGMA journal_mode").fetchone() == ("wal",)
            if is_new:
                self._create(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _connect_to_read(self, failure: sqlite3.OperationalError) -> sqlite3.Connection:
        """A full or read-only disk has no room for the log's shared memory, but can still be read."""
        if is_error(failure, sqlite3.SQLITE_BUSY) or not self._file.exists():
            raise failure
        log = Path(f"{self._file}-wal")
        has_log = log.exists() and log.stat().st_size
        connection = _connection_to(self._file.as_uri() + ("" if has_log else "?immutable=1"))
        try:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE").fetchone()  # keeps that memory private
            if self._check_version(connection):
                raise failure
        except BaseException:
            connection.close()
            raise
        return connection

    def _check_version(self, connection: sqlite3.Connection) -> bool:
        """Return whether the database is still empty."""
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != APPLICATION_ID:
            raise StoreError(f"{self._file} is not the index of a store; choose another folder")
        if version > FORMAT_VERSION:
            raise StoreError(
                f"the store in {self._folder} has format version {version}, and this asyncluster knows "
                f"only up to {FORMAT_VERSION}; upgrade asyncluster"
            )
        return not tables

    def _create(self, connection: sqlite3.Connection) -> None:
        with _transaction(connection, "BEGIN IMMEDIATE"):
            if not self._check_version(connection):
                return  # another process was quicker
            if packs.Packs(self._folder).names() or catalog.path_in(self._folder).exists():
                raise StoreError(f"the store in {self._folder} has lost its index; {REPAIR}")
            schema.create(connection)
        packs.sync_folder(self._folder)

    def _refuse_wgit_folder(self) -> None:
        with contextlib.suppress(OSError), open(self._folder / "metadata.json", "rb") as file:
            if b'"created_on"' in file.read(256):
                raise StoreError(
                    f"{self._folder} holds a store that fairscale's wgit wrote, in another format, and has "
                    "been left alone; choose another folder, and add its contents there"
                )


def is_error(error: BaseException, *codes: int) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF in codes


def is_local(folder: Path) -> bool:
    return file_system(folder) in _LOCAL_FILE_SYSTEMS


def file_system(folder: Path) -> str:
    """Return the type of the file system that holds ``folder``."""
    import psutil

    real = folder.resolve()
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    return next((mounts[place] for place in (real, *real.parents) if place in mounts), "")


def _connection_to(uri: str) -> sqlite3.Connection:
    return sqlite3.connect(uri, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False, uri=True)


def wait_for_lock(descriptor: int) -> None:
    deadline, pause = time.monotonic() + BUSY_SECONDS, 0.0005
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError):
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        time.sleep(pause := min(2 * pause, 0.02))
    raise OSError(errno.EBUSY, "the index is locked")


def _inode(path: Path) -> int:
    try:
        return os.stat(path).st_ino
    except FileNotFoundError:
        return 0


@contextlib.contextmanager
def _transaction(connection: sqlite3.Connection, begin: str) -> Iterator[None]:
    connection.execute(begin)
    try:
        yield
        connection.execute("COMMIT")
    finally:
        if connection.in_transaction:
            connection.execute("ROLLBACK")


def _close_for_fork() -> None:
    """SQLite in a child would believe that it held its parent's locks, even through a new connection."""
    _every_lock.acquire()
    for database in list(_every):
        database._lock.acquire()
        _held_for_fork.append(database)
        database.close()


def _resume_after_fork() -> None:
    while _held_for_fork:
        _held_for_fork.pop()._lock.release()
    _every_lock.release()


forks.around(_close_for_fork, _resume_after_fork)
