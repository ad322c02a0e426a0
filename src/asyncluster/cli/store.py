"""``asyncluster store``."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import asyncluster
from asyncluster._wire import addresses, sockets, tokens
from asyncluster.cli import options
from asyncluster.errors import StoreError

if TYPE_CHECKING:
    from asyncluster.store import SHA1Store
    from asyncluster.store.records import ObjectInfo

STORE_VARIABLE = "ASYNCLUSTER_STORE"
_SHORT_SHA1 = 12


def _shared_options(command: Any) -> Any:
    """They are accepted before the subcommand and after it."""
    folder = f"The store's folder.  [default: ${STORE_VARIABLE}]"
    master = f"Use this master's store.  [default: ${addresses.ADDRESS_VARIABLE}]"
    command = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")(command)
    command = options.token_file(command)
    command = click.option("--address", metavar="HOST:PORT", help=master)(command)
    return click.option("--store", "folder", metavar="DIR", help=folder)(command)


@click.group()
@_shared_options
def store(**shared: Any) -> None:
    """Keep checkpoints: deduplicated, compressed, and safe against crashes.

    REF is a name, which means its newest version, or a SHA-1, or at least four of its first digits.
    """


@dataclasses.dataclass
class _Session:
    store: "SHA1Store"
    as_json: bool

    def report(self, result: object, *lines: str) -> None:
        if self.as_json:
            click.echo(json.dumps(result, indent=2, default=_to_json))
        else:
            for line in lines:
                click.echo(_printable(line))

    async def resolve(self, ref: str) -> str:
        """A name comes before a prefix that looks the same."""
        if re.fullmatch("[0-9a-fA-F]{4,39}", ref) and not await self.store.exists(ref):
            matches = await self.store._complete(ref)
            if len(matches) > 1:
                raise StoreError(f"several SHA-1s begin with {ref}; give more digits: {', '.join(matches)}")
            if not matches:
                raise StoreError(f"no object is named {ref!r}, and no SHA-1 begins with it")
            return matches[0]
        return ref

    @contextlib.contextmanager
    def progress(self, label: str, total: int | None) -> Iterator[None]:
        if not sys.stderr.isatty():
            yield
            return
        from rich import console, progress

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            *(progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            redirect_stdout=False,
        ) as bar:
            self.store._progress = functools.partial(
                bar.advance, bar.add_task(_printable(label), total=total)
            )
            yield


def _command(
    *, creates: bool = False, opens: bool = True
) -> Callable[[Callable[..., Awaitable[None]]], click.Command]:
    def decorate(function: Callable[..., Awaitable[None]]) -> click.Command:
        @functools.wraps(function)
        def run(**arguments: Any) -> None:
            group = click.get_current_context().parent
            assert group
            shared = {key: arguments.pop(key) or earlier for key, earlier in group.params.items()}
            session = _Session(_choose(shared, creates), shared["as_json"])

            async def main() -> None:
                try:
                    if opens:
                        await session.store.__aenter__()
                    await function(session, **arguments)
                finally:
                    await session.store.__aexit__()

            asyncluster.run(main())

        return store.command()(_shared_options(run))

    return decorate


def _choose(shared: dict[str, Any], creates: bool) -> "SHA1Store":
    from asyncluster.store import local, remote

    folder, master = shared["folder"], shared["address"]
    if folder and master:
        raise click.UsageError("give --store for a folder or --address for a cluster's store, not both")
    if not (folder or master):
        folder = os.environ.get(STORE_VARIABLE)
    if folder:
        if not (creates or local.LocalBackend(Path(folder).expanduser()).exists()):
            raise StoreError(f"there is no store in {folder}; `asyncluster store add` makes one")
        return asyncluster.SHA1Store(folder)
    if not (master := master or addresses.address_from_environment()):
        raise click.UsageError(f"say which store, with --store DIR, ${STORE_VARIABLE} or --address HOST:PORT")
    credentials = tokens.find_credentials(options.read_token(shared["token_file"]))
    return remote.cluster_store(
        addresses.parse_address(master), credentials, patience=sockets.HANDSHAKE_SECONDS
    )


def _to_json(thing: Any) -> Any:
    return thing.isoformat() if isinstance(thing, datetime) else dataclasses.asdict(thing)


def _printable(text: str) -> str:
    """Names come from users, and must not steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _size(count: float) -> str:
    from rich.filesize import decimal

    return decimal(int(count))


def _table(objects: Sequence["ObjectInfo"]) -> list[str]:
    row = f"{{:{_SHORT_SHA1}.{_SHORT_SHA1}}}  {{:6}}  {{:>4}}  {{:>10}}  {{:19}}  {{}}".format
    lines = [row("sha1", "kind", "refs", "size", "created", "names")]
    for each in objects:
        created = f"{each.created.astimezone():%Y-%m-%d %H:%M:%S}"
        lines.append(
            row(each.sha1, each.kind, each.ref_count, _size(each.size), created, ", ".join(each.names))
        )
    return [line.rstrip() for line in lines] if objects else ["The store is empty."]


_allow_pickle = click.option(
    "--allow-pickle", is_flag=True, help="Unpickle what needs it, which can run any code that it holds."
)


@_command(creates=True)
@click.argument("files", metavar="PATH...", nargs=-1, required=True, type=click.Path(exists=True))
@click.option("--name", help="Make each in turn this name's newest version.")
@click.option("--compress/--no-compress", default=True, show_default=True, help="Compress new blocks.")
@click.option("--base", metavar="REF", help="Keep differences from this.  [default: the name's last version]")
async def add(
    session: _Session, files: Sequence[str], name: str | None, compress: bool, base: str | None
) -> None:
    """Store files and folders, and print their SHA-1s as sha1sum does."""
    base = base and await session.resolve(base)
    added = []
    try:
        for file in files:
            with session.progress(file, None if os.path.isdir(file) else os.path.getsize(file)):
                sha1 = await session.store.add(os.path.join(os.getcwd(), file), compress, name, base=base)
            added.append({"sha1": sha1, "path": file})
            if not session.as_json:
                session.report(None, f"{sha1}  {file}")
    finally:
        session.report(added)  # those that were added stay, so say which


@_command()
@click.argument("ref")
@click.argument("path", type=click.Path(allow_dash=True))
@click.option("--force", "-f", is_flag=True, help="Replace PATH if it exists.")
@_allow_pickle
async def get(session: _Session, ref: str, path: str, force: bool, allow_pickle: bool) -> None:
    """Write an object to a file or a folder.

    Those come back as they were; a file on standard output if PATH is -. A value is written as .pt or
    .safetensors.
    """
    info = await session.store.stat(await session.resolve(ref))
    if path in ("-", "/dev/stdout"):
        return await session.store.export(info.sha1, "/dev/stdout")
    if not force and (os.listdir(path) if os.path.isdir(path) else os.path.isfile(path)):
        raise StoreError(f"{path} exists; pass --force to replace it")
    with session.progress(path, info.size):
        await session.store.export(info.sha1, os.path.join(os.getcwd(), path), allow_pickle=allow_pickle)
    session.report({"sha1": info.sha1, "path": path})


@_command()
async def ls(session: _Session) -> None:
    """List the objects, newest first."""
    objects = await session.store.list()
    session.report(objects, *_table(objects))


@_command()
@click.argument("name")
async def log(session: _Session, name: str) -> None:
    """List the versions of a name, newest first."""
    if not (versions := await session.store.history(name)):
        raise StoreError(f"no object is named {name!r}; `asyncluster store ls` shows the names")
    session.report(versions, *_table(versions))


@_command()
@click.argument("old", metavar="REF")
@click.argument("new", metavar="REF")
@_allow_pickle
async def diff(session: _Session, old: str, new: str, allow_pickle: bool) -> None:
    """List the tensors and other parts that differ."""
    old, new = await session.resolve(old), await session.resolve(new)
    changes = await session.store.diff(old, new, allow_pickle=allow_pickle)
    session.report(changes, *(f"{change:8} {path}" for path, change in changes.items()))


@_command()
@click.argument("refs", metavar="REF...", nargs=-1, required=True)
async def rm(session: _Session, refs: Sequence[str]) -> None:
    """Drop one reference for each REF. An object goes with its last."""
    resolved = [await session.resolve(ref) for ref in refs]
    for ref in resolved:
        await session.store.stat(ref)  # a mistyped one stops the command before anything is dropped
    dropped = []
    try:
        for ref in resolved:
            info = await session.store.stat(ref)
            await session.store.delete(ref)
            dropped.append({"sha1": info.sha1, "ref_count": info.ref_count - 1})
    finally:  # those that were dropped are gone, so say which
        lines = [f"{each['sha1']}  references left: {each['ref_count']}" for each in dropped]
        session.report(dropped, *lines)


@_command()
@click.argument("name")
@click.option("--keep", type=click.IntRange(0), required=True, help="How many of the newest versions stay.")
async def prune(session: _Session, name: str, keep: int) -> None:
    """Drop a name's older versions."""
    await session.store.stat(name)
    dropped = await session.store.prune(name, keep)
    session.report({"dropped": dropped}, f"Versions dropped: {dropped}")


@_command()
async def du(session: _Session) -> None:
    """Show the original, deduplicated and compressed size."""
    usage = await session.store.usage()
    lines = [
        f"{label:9} {_size(size):>10}  {size / (usage.original or 1):6.1%}"
        for label, size in dataclasses.asdict(usage).items()
    ]
    session.report(usage, *lines)


@_command()
async def verify(session: _Session) -> None:
    """Check every block against its hash. Exits with 1 if objects are damaged."""
    with session.progress("verifying", (await session.store.usage()).deduped):
        damaged = await session.store.verify()
    session.report(damaged, *([f"damaged  {sha1}" for sha1 in damaged] or ["The store is sound."]))
    if damaged:
        raise click.ClickException("the store is damaged; adding the same content again heals it")


_recheck = click.option(
    "--recheck", is_flag=True, help="Also mend the versions that are there already, where they lack blocks."
)


@_command()
@click.argument("target")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_recheck
async def push(session: _Session, target: str, names: Sequence[str], recheck: bool) -> None:
    """Copy what TARGET lacks: another store's folder, or s3://bucket/prefix."""
    with session.progress(target, None):
        count = await session.store.push(target, names or None, recheck=recheck)
    session.report({"copied": count}, f"Versions copied: {count}")


@_command(creates=True, opens=False)
@click.argument("source")
@click.argument("names", metavar="[NAME]...", nargs=-1)
@_recheck
async def pull(session: _Session, source: str, names: Sequence[str], recheck: bool) -> None:
    """Copy what this store lacks from SOURCE: another store's folder, or s3://bucket/prefix."""
    with session.progress(source, None):
        count = await session.store.pull(source, names or None, recheck=recheck)
    session.report({"copied": count}, f"Versions copied: {count}")


@_command(opens=False)
async def repair(session: _Session) -> None:
    """Rebuild a lost or damaged index from what lies with the packs."""
    is_rebuilt, has_gaps = await session.store._call("repair")
    count = len(await session.store.list())
    lines = [f"The index has been rebuilt. Objects: {count}" if is_rebuilt else "The index is sound."]
    if has_gaps:
        lines.append("The catalog was damaged too: some versions may be missing, and some deleted ones back.")
        lines.append("Packs that nothing is known to use are kept in store.packs/lost.")
    if is_rebuilt:
        lines.append("`asyncluster store verify` checks their content.")
    session.report({"rebuilt": is_rebuilt, "complete": not has_gaps, "objects": count}, *lines)
    if has_gaps:
        raise click.exceptions.Exit(1)


@_command()
async def gc(session: _Session) -> None:
    """Free the space that deletes and crashes have left unused."""
    freed = await session.store.gc()
    session.report({"freed": freed}, f"Freed {_size(freed)}.")
