"""Getting a cluster: joining one, starting one in the background, or running one on the current loop."""

import asyncio
import atexit
import contextlib
import os
from collections.abc import Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass, field
from typing import Any, Literal, TypeVar

import uvloop

from asyncluster._caller import echo as echoing
from asyncluster._caller import functions, options, preamble, session, specs
from asyncluster._caller.membership import Echo, Membership, inherit, inherited
from asyncluster._code import bundle, collect
from asyncluster._master.store import TEMPORARY, store_folder
from asyncluster._private_cluster import PrivateCluster
from asyncluster._runtime import checks, forks, io_thread, namespaces
from asyncluster._runtime.service import Service, start_together
from asyncluster._runtime.tasks import logger, off_loop
from asyncluster._wire import addresses, sockets, tokens
from asyncluster._wire import messages as m
from asyncluster._wire.tokens import Credentials
from asyncluster._worker import hardware
from asyncluster.client import Client
from asyncluster.errors import AuthenticationError
from asyncluster.master import Master
from asyncluster.worker import Worker

T = TypeVar("T")

POST_MORTEM_VARIABLE = "ASYNCLUSTER_POST_MORTEM"


def run(main: Coroutine[Any, Any, T], *, debug: bool | None = None) -> T:
    """`asyncio.run` on uvloop, which makes calls quicker."""
    return uvloop.run(main, debug=debug)


def connect(
    address: str | None = None,
    *,
    files: collect.Patterns | None = None,
    setup: Callable[[], object] | None = None,
    namespace: str | None = None,
    python: str | os.PathLike[str] | None = None,
    packages: Sequence[str] | str | os.PathLike[str] | None = None,
    cpu_num: float | Literal["all"] | None = None,
    gpus: str | Iterable[int | str] | None = None,
    resources: Mapping[str, float] | None = None,
    store: str | os.PathLike[str] | None = None,
    echo: Echo | None = None,
    post_mortem: bool | None = None,
    master_timeout: float | None = None,
    token: str | None = None,
    tls: tokens.TlsFolder = None,
) -> "Connecting":
    """Join a cluster, and give the `Client`. Await it, or use ``async with`` to disconnect on leaving.

    With no ``address``, that is the cluster this process is in already, else the one at
    ``$ASYNCLUSTER_ADDRESS``, else a new one in a child process. That one rations its CPUs only if
    ``cpu_num`` is given, as a number or ``"all"``. It has ``gpus`` and ``resources`` as a `Worker` does, and
    a temporary store unless ``store`` names a folder.

    The project's modules, and the files, folders and globs in ``files``, go to the workers that
    cannot see them. Connecting again gives the same client, and ships them afresh: without
    ``files``, whatever the earlier ones match now.

    ``setup`` is called in the process of each actor and function that this one starts from now on, and of
    theirs, before their code. It is for what the script has registered or configured in libraries.

    Those processes run on the interpreter at ``python`` on their workers, and with ``packages`` (a list, or
    a requirements file) installed over its own. The names of actors and those in the cluster's store lie in
    ``namespace``, which defaults to ``$ASYNCLUSTER_NAMESPACE``.

    What this process's actors print also appears on its own standard output, unless ``echo`` is
    False or ``"stderr"``. With ``post_mortem``, a call that raises stops there, as at a breakpoint.
    These two default to ``$ASYNCLUSTER_ECHO`` and ``$ASYNCLUSTER_POST_MORTEM``.

    A master that is lost later is waited for for ``master_timeout`` seconds: by default, what it says.
    """
    if store is not None and address is not None:
        raise ValueError(
            "store is for a cluster that connect() starts; give it to `asyncluster master` instead"
        )
    echoing.choice(echo)
    if not isinstance(post_mortem, bool | None):
        raise TypeError(f"post_mortem must be True or False, not {post_mortem!r}")
    offer: dict[str, Any] = {}
    if cpu_num is not None:
        offer["cpu_num"] = hardware.count_cpus() if cpu_num == "all" else checks.amount("cpu_num", cpu_num)
    if gpus is not None:
        offer["gpus"] = hardware.find_gpus(gpus)
    if resources is not None:
        offer["resources"] = checks.resources(resources)
    if offer and address is not None:
        raise ValueError(
            f"{min(offer)} is for a cluster that connect() starts; give it to `asyncluster worker` instead"
        )
    patterns = [files] if isinstance(files, str | os.PathLike) else None if files is None else list(files)
    return Connecting(
        _Request(
            None if address is None else addresses.parse_address(address),
            patterns,
            offer,
            token,
            echo,
            store=None if store is None else store_folder(store),
            tls=tls,
            master_timeout=checks.master_timeout(master_timeout),
            setup=None if setup is None else (setup, preamble.pack_setup(setup)),
            post_mortem=post_mortem,
            namespace=None if namespace is None else namespaces.check(namespace),
            python=options.check_python("python", python),
            packages=options.check_packages("packages", packages),
        )
    )


async def disconnect() -> None:
    """End the actors that this process owns, and leave the cluster. Does nothing if it is in none."""
    await io_thread.run(_disconnect(None))


def is_connected() -> bool:
    """Whether this process is in a cluster: by `connect`, as an actor, or as the child of one that is."""
    return inherited() is not None


def add_setup(name: str, setup: Callable[[], object] | None) -> None:
    """For libraries: as ``connect(setup=)``, but before that one, and for whichever cluster is joined.

    It replaces the one that was added under the same ``name``. None removes that.
    """
    if setup is None:
        preamble.library_setups.pop(name, None)
    else:
        preamble.library_setups[name] = preamble.pack_setup(setup)
    functions.start_afresh()


@dataclass(frozen=True)
class _Request:
    address: addresses.Address | None
    files: list[str | os.PathLike[str]] | None
    offer: dict[str, Any]  # what the worker of a new cluster is given
    token: str | None
    echo: Echo | None
    embedded: bool = False
    store: str | None = None
    tls: tokens.TlsFolder = None
    master_timeout: float | None = None
    setup: tuple[preamble.Setup, bytes] | None = None
    post_mortem: bool | None = None
    namespace: str | None = None
    python: str | None = None
    packages: tuple[str, ...] | str | None = None


class Connecting:
    """What `connect` returns. Leaving ``async with`` disconnects, unless the process was connected before."""

    def __init__(self, request: _Request) -> None:
        self._request = request
        self._made: Client | None = None
        self._pid = os.getpid()

    def __await__(self) -> Generator[Any, None, Client]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Client:
        self._made = None
        try:
            return await io_thread.run(self._enter())
        except asyncio.CancelledError:  # the I/O thread may have connected just before
            await io_thread.run(self._exit())
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        if self._made and self._pid == os.getpid():
            await io_thread.run(self._exit())

    async def _enter(self) -> Client:
        client, is_new = await _connect(self._request)
        self._made = client if is_new else None
        return client

    async def _exit(self) -> None:
        if self._made:
            await _disconnect(self._made)


class LocalCluster(Service):
    """A master and ``workers`` workers on the running loop, and this process connected to them.

    Use it with ``async with``. ``cpu_num``, ``resources`` and ``value_memory`` are per worker; by default
    the workers share this machine's CPUs. The ``gpus`` are dealt out among them. The cluster's store is
    temporary unless ``store`` names a folder. The cluster acts only while its
    loop runs, so a blocking call from that loop's thread is a `RuntimeError`. ``echo`` is as for
    `connect`. ``dashboard_url`` is ``monitor_url`` with the view token, for a browser.
    """

    address: str
    client: Client
    monitor_url: str
    dashboard_url: str

    def __init__(
        self,
        cpu_num: float | None = None,
        *,
        workers: int = 1,
        store: str | os.PathLike[str] | None = None,
        gpus: str | Iterable[int | str] | None = None,
        resources: Mapping[str, float] | None = None,
        preload: str | Iterable[str] = (),
        value_memory: int | str | None = None,
        monitor_port: int = 0,
        echo: Echo | None = None,
        token: str | None = None,
        tls: tokens.TlsFolder = None,
    ) -> None:
        super().__init__()
        self._count = checks.count("workers", workers)
        self._cpus = (
            max(1, hardware.count_cpus() // workers) if cpu_num is None else checks.amount("cpu_num", cpu_num)
        )
        self._gpus = hardware.find_gpus(gpus)
        self._resources = checks.resources(resources)
        self._preload = [preload] if isinstance(preload, str) else list(preload)
        self._value_memory = value_memory
        self._echo = echoing.choice(echo)
        self._credentials = credentials_for_own_cluster(token, tls)
        self._master = Master(
            0,
            monitor_port=monitor_port or 0,
            store=TEMPORARY if store is None else store,
            master_timeout=0,
            **vars(self._credentials),
        )
        self._workers: list[Worker] = []
        self._cleanup = contextlib.AsyncExitStack()

    async def _start(self) -> None:
        await self._cleanup.enter_async_context(self._master)
        self.address = self._master.address
        self.monitor_url, self.dashboard_url = str(self._master.monitor_url), str(self._master.dashboard_url)
        self._master._scheduler.fixed = True
        self._workers = [
            Worker(
                self.address,
                self._cpus,
                gpus=self._gpus[index :: self._count],
                resources=self._resources,
                preload=self._preload,
                value_memory=self._value_memory,
                **vars(self._credentials),
            )
            for index in range(self._count)
        ]
        await start_together(self._cleanup, self._workers)
        address, token, tls = addresses.parse_address(self.address), *astuple(self._credentials)
        request = _Request(address, [], {}, token, self._echo, embedded=True, tls=tls)
        self.client = await self._cleanup.enter_async_context(Connecting(request))

    async def _stop(self) -> None:
        for worker in self._workers:
            worker._stop_for_good()
        await self._cleanup.aclose()

    async def serve_forever(self) -> None:
        await self._master.serve_forever()


@dataclass
class _State:
    """Used on the I/O thread alone."""

    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    private: PrivateCluster | None = None


_state = _State()
_client: Client | None = None


async def _connect(request: _Request) -> tuple[Client, bool]:
    """Return the client, and whether this is what connected it."""
    global _client
    async with _state.lock:
        collect.expand(request.files or ())  # a typing error is worth hearing of even if nothing is shipped
        membership = await _membership_to_keep(request)
        is_new = membership is None
        try:
            if membership is None:
                await _stop_private_cluster()  # of a connection that was lost
                membership = await _new_membership(request)
                session.start(membership, sockets.HANDSHAKE_SECONDS)
            elif request.tls is not None and tokens.find_tls(request.tls) != membership.credentials.tls:
                raise ValueError(
                    "this process is connected already, without that tls; call disconnect() first"
                )
            else:
                _ignore_own_cluster_options(request, "this process is connected already")
            terms_before = membership.start_terms
            _apply_settings(request, membership, is_new=is_new)
            current = session.current()
            await current.joined()
            # An actor passes on the code that it came with.
            if membership.ships and (request.files or not membership.permanent):
                await _ship(current, request.files)
            if terms_before != membership.start_terms:
                functions.start_afresh()
        except BaseException:
            if is_new:
                await _leave()
            raise
        if _client is None or _client._membership is not membership:
            _client = Client(membership)
        return _client, is_new


def _apply_settings(request: _Request, membership: Membership, *, is_new: bool) -> None:
    """What is not given stays as it is, or at first comes from the environment."""
    membership.environment = specs.override(membership, request.python, request.packages)
    if is_new or request.echo is not None:
        membership.echo = echoing.choice(request.echo)
    if request.post_mortem is not None:
        membership.post_mortem = request.post_mortem
    elif is_new:
        text = addresses.tidy(os.environ.get(POST_MORTEM_VARIABLE, "")).lower()
        membership.post_mortem = text not in ("", "0", "false", "no", "off")
    if request.namespace is not None:
        membership.namespace = request.namespace
    elif is_new:
        membership.namespace = namespaces.from_environment()
    if request.setup:
        membership.setup, membership.packed_setup = request.setup


def _ignore_own_cluster_options(request: _Request, reason: str) -> None:
    for name in [*request.offer, *(["store"] if request.store else [])]:
        logger.warning("asyncluster: %s is ignored, as %s", name, reason)


async def _membership_to_keep(request: _Request) -> Membership | None:
    membership = inherited()
    if (
        membership is None
        or request.address is None
        or await _same_place(request.address, membership.address)
    ):
        return membership
    if session.active() or membership.permanent:
        raise ValueError(
            f"this process is connected to {membership.address}, and can be in one cluster at a time; "
            "call disconnect() first"
        )
    return None


async def _same_place(first: addresses.Address, second: addresses.Address) -> bool:
    if first == second or first.port != second.port:
        return first == second
    try:
        return not set(await addresses.resolve(first.host)).isdisjoint(await addresses.resolve(second.host))
    except OSError:
        return False


async def _new_membership(request: _Request) -> Membership:
    address = request.address
    if address is None and (from_environment := addresses.address_from_environment()):
        address = addresses.parse_address(from_environment)
    if address is not None:
        if request.store:  # the offer is ignored quietly: a laptop's script loses nothing by that
            logger.warning("asyncluster: store is ignored, as the cluster at %s has its own or none", address)
        credentials = tokens.find_credentials(request.token, request.tls)
        return Membership(
            address, credentials, ships=not request.embedded, master_timeout=request.master_timeout
        )
    credentials = credentials_for_own_cluster(request.token, request.tls)
    _state.private = PrivateCluster()
    address = addresses.parse_address(await _state.private.start(request.offer, request.store, credentials))
    return Membership(address, credentials, ships=False)


def credentials_for_own_cluster(given: str | None, tls: tokens.TlsFolder = None) -> Credentials:
    """The user's usual token lets `asyncluster status` in, but is not worth failing for."""
    try:
        return tokens.find_credentials(given, tls)
    except AuthenticationError:
        if given is not None:
            raise
        return tokens.find_credentials(tokens.new_token(), tls)


async def _ship(current: session.Session, given: list[str | os.PathLike[str]] | None) -> None:
    membership = current.membership
    files = [each for each in membership.files if collect.matches(each)] if given is None else given
    code, data = await off_loop(lambda: bundle.pack(collect.select(files, frozen_cwd=membership.frozen_cwd)))
    await current.ship(m.CodeUpload(code.digest, data))
    membership.shipped = code
    if given is not None:
        membership.files = tuple(os.fspath(each) for each in given if not isinstance(each, collect.Selection))


async def _disconnect(only: Client | None) -> None:
    async with _state.lock:
        if only is None or inherited() in (None, only._membership):
            await _leave()


async def _leave() -> None:
    try:
        if current := session.active():
            await current.leave()
        elif (membership := inherited()) and not membership.permanent:
            inherit(None)
    finally:
        await _stop_private_cluster()


async def _stop_private_cluster() -> None:
    private, _state.private = _state.private, None
    if private:
        await private.stop()


@atexit.register
def _leave_nothing_behind() -> None:
    if _state.private:
        io_thread.block(_disconnect(None))
    elif current := session.active():
        io_thread.block(current.workers.flush_output())


@forks.in_child
def _forget_in_child() -> None:
    global _state
    forks.leave_alone(_state)
    _state = _State()
