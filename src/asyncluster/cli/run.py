"""``asyncluster run``: a cluster that lasts as long as one script: here, over ssh or in a Slurm job."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

import asyncluster
from asyncluster._master.store import TEMPORARY
from asyncluster._runtime.service import start_together
from asyncluster._wire import addresses, http, tokens
from asyncluster._wire import messages as m
from asyncluster.cli import options, servers, slurm, ssh
from asyncluster.cli.script import SIGNALS, Script
from asyncluster.cluster import credentials_for_own_cluster
from asyncluster.errors import ClusterError
from asyncluster.master import Master
from asyncluster.worker import Worker

_SIGNAL_SPREAD_SECONDS = 2.0  # for Slurm's SIGTERM to reach every node
_POLL_SECONDS = 0.02
_NO_SCRIPT = "there is no script {!r}; for a module, put -m before it"


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-m", "is_module", is_flag=True, help="SCRIPT is the name of a module, as for python -m.")
@options.ray
@ssh.options
@click.option(
    "--cpu-num",
    type=servers._CPUS,
    metavar="N",
    help="Ration this many CPUs on each node.  [default: all, and actors may ask for more]",
)
@click.option(
    "--store",
    type=click.Path(path_type=Path),
    metavar="DIR",
    help="Keep the cluster's store here.  [default: a temporary folder]",
)
@options.replica
@click.option(
    "--host",
    help="Where the master listens.  [default: 127.0.0.1; everywhere with --ssh or several nodes]",
)
@click.option("--port", type=servers._PORT, default=0, help="The master's port.  [default: a free one]")
@click.option(
    "--monitor-port", type=servers._PORT, default=0, help="The dashboard's port.  [default: a free one]"
)
@click.option(
    "--join-timeout",
    type=servers._SECONDS,
    default=ssh.JOIN_SECONDS,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for all hosts or nodes.",
)
@servers._worker_options
@options.token_file
@click.option("--address", hidden=True)
@click.argument("script")
@click.argument("arguments", metavar="[ARGS]...", nargs=-1, type=click.UNPROCESSED)
def run(
    script: str,
    arguments: tuple[str, ...],
    is_module: bool,
    ray: bool,
    hosts: list[str],
    ssh_python: str | None,
    address: str | None,
    cpu_num: float | None,
    store: Path | None,
    replica: str | None,
    host: str | None,
    port: int,
    monitor_port: int,
    join_timeout: float,
    token_file: Path | None,
    **worker_options: Any,
) -> None:
    """Run a script on a cluster of its own, and exit with its code.

    Under srun, with one task per node, the cluster spans the nodes and the script runs on the first.
    """
    if address is not None:
        raise click.UsageError(
            "run starts a cluster of its own; for one that is running, use `asyncluster submit`"
        )
    task = slurm.Task.find()
    if hosts and task and task.count > 1:
        raise click.UsageError("srun has started this on each node already; leave out --ssh")
    if (other := addresses.address_from_environment()) and not (task and task.rank):
        click.echo(
            f"asyncluster: run starts a cluster of its own; `asyncluster submit` uses the one at {other}",
            err=True,
        )
    if not (is_module or os.path.exists(script) or (task and task.count > 1)):
        raise FileNotFoundError(_NO_SCRIPT.format(script))
    if ray and not (task or _has_cluster_flags()):  # then `ray.init` says what the cluster is to have
        variables = {name: text for name, text in os.environ.items() if name != addresses.ADDRESS_VARIABLE}
        command = [sys.executable, "-m" if is_module else "--", script, *arguments]
        os.execve(sys.executable, command, variables | _ray_variables())
    if task and worker_options["gpus"] is None:
        worker_options["gpus"] = task.gpus
    plan = _Plan(
        script=script,
        is_module=is_module,
        ray=ray,
        arguments=arguments,
        hosts=hosts,
        ssh_python=ssh_python,
        join_timeout=join_timeout,
        cpu_num=cpu_num,
        store=store,
        replica=replica,
        host=host,
        port=port,
        monitor_port=monitor_port,
        token_file=token_file,
        worker_options=worker_options,
    )
    meeting = slurm.Meeting(task, join_timeout) if task and task.count > 1 else None
    sys.exit(asyncluster.run(_Node(plan, task, meeting).serve()))


def _has_cluster_flags() -> bool:
    context = click.get_current_context()
    names = context.params.keys() - {"script", "arguments", "is_module", "ray"}
    return any(context.get_parameter_source(name) is ParameterSource.COMMANDLINE for name in names)


def _ray_variables() -> dict[str, str]:
    """That folder's module ``ray`` installs the layer in the script, and in any Python that it starts."""
    folder = Path(asyncluster.__file__).with_name("compat") / "ray" / "_path"
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}


@dataclass(frozen=True, kw_only=True)
class _Plan:
    script: str
    is_module: bool
    ray: bool
    arguments: tuple[str, ...]
    hosts: list[str]
    ssh_python: str | None
    join_timeout: float
    cpu_num: float | None
    store: Path | None
    replica: str | None
    host: str | None
    port: int
    monitor_port: int
    token_file: Path | None
    worker_options: dict[str, Any]


class _ScriptsMaster(Master):
    """Takes no notice of the script's death, as `_Node` decides what follows that.

    Slurm signals the script and the workers together. Ending the script's actors would cut the drain short.
    """

    script_pid: int | None = None

    def _lose(self, number: int, goodbye: m.Goodbye) -> None:
        client = self._scheduler.clients.get(number)
        if not client or (client.info.hostname, client.info.pid) != (socket.gethostname(), self.script_pid):
            super()._lose(number, goodbye)


class _Node:
    """One ``asyncluster run``. Each has a worker; the first, or only, has the master and the script too."""

    def __init__(self, plan: _Plan, task: slurm.Task | None, meeting: slurm.Meeting | None) -> None:
        self._plan, self._task, self._meeting = plan, task, meeting
        self._worker: Worker | None = None
        self._script: Script | None = None
        self._has_started = False
        self._is_terminated = False
        self._interruption = 0  # the signal that cut the start short

    async def serve(self) -> int:
        """Return the exit code."""
        loop = asyncio.get_running_loop()
        serving = loop.create_task(self._take_part())
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup, which the script inherits
                loop.add_signal_handler(number, self._signalled, number, serving)
        try:
            return await serving
        except asyncio.CancelledError:
            if self._meeting:
                self._meeting.close()
            return 128 + self._interruption

    def _signalled(self, number: int, serving: asyncio.Task[int]) -> None:
        if not self._has_started:
            if number not in (signal.SIGUSR1, signal.SIGUSR2):
                self._interruption = number
                serving.cancel()
            return
        if number == signal.SIGTERM:
            self._is_terminated = True
            if self._task and self._worker:  # Slurm's SIGKILL will not wait for the script
                self._worker._end()
        if self._script:
            self._script.pass_on(number)

    async def _take_part(self) -> int:
        try:
            given = options.read_token(self._plan.token_file)
            self._credentials = (
                tokens.find_credentials(given) if self._meeting else credentials_for_own_cluster(given)
            )
            if self._meeting and self._task and self._task.rank:
                return await self._follow(self._meeting)
            return await self._lead()
        except (ClusterError, OSError, ValueError) as error:
            if self._meeting:
                await self._meeting.report_failure(str(error))
            raise

    async def _follow(self, meeting: slurm.Meeting) -> int:
        async with self._make_worker(await meeting.find_master(), host=None) as worker:
            meeting.report_joined()
            self._has_started = True
            await worker.serve_forever()
        return 0  # srun exits with the highest of its tasks' codes, which is to be the script's

    async def _lead(self) -> int:
        plan, meeting = self._plan, self._meeting
        if not (plan.is_module or os.path.exists(plan.script)):
            raise FileNotFoundError(_NO_SCRIPT.format(plan.script))
        host, public_host = await self._choose_hosts()
        master = _ScriptsMaster(
            plan.port,
            host=host,
            monitor_port=plan.monitor_port,
            store=plan.store or TEMPORARY,
            replica=plan.replica,
            master_timeout=servers._REJOIN_SECONDS if meeting or plan.hosts else 0,
            **vars(self._credentials),
        )
        async with contextlib.AsyncExitStack() as workers, master:  # stopping the master stops them all
            public = addresses.parse_address(master.address)._replace(host=public_host)
            if meeting:
                meeting.announce(str(public))
            worker = self._make_worker(master.address, host=host)
            hosts = ssh.Hosts(
                plan.hosts,
                plan.ssh_python,
                master,
                plan.worker_options | {"cpu_num": plan.cpu_num},
                ration_cpus=worker._ration_cpus,
                seconds=plan.join_timeout,
            )
            await start_together(workers, [hosts, worker])
            if meeting:
                meeting.report_joined()
                await meeting.wait_for_all()
            master._scheduler.fixed = True
            click.echo(_describe(master, public), err=True)
            code = await self._run_script(master)
            if self._is_terminated or code == 128 + signal.SIGTERM:  # ours may be on its way
                hosts.drain()
                await worker._end()
                await _wait_for_drains(master)
            return code

    async def _choose_hosts(self) -> tuple[str, str]:
        """Return where the master listens, and where other nodes find it."""
        given = self._plan.host and addresses.parse_listen_address(self._plan.host, self._plan.port).host
        if self._plan.hosts:
            given = given or "0.0.0.0"
        if not (self._meeting and self._task) or (given and not addresses.is_wildcard(given)):
            return given or "127.0.0.1", http.public_host(given or "127.0.0.1")
        public = await self._task.node_address()
        if given or addresses.is_loopback(public):
            return given or public, public
        # Not on that name alone: a node often resolves its own to loopback.
        with contextlib.suppress(OSError):
            if ":" in (await addresses.resolve(public))[0]:
                return "::", public
        return "0.0.0.0", public

    def _make_worker(self, address: str, *, host: str | None) -> Worker:
        plan = self._plan
        cpus = self._task.cpus if self._task and plan.cpu_num is None else plan.cpu_num
        timeout = servers._REJOIN_SECONDS if self._meeting else 0
        self._worker = servers._make_worker(
            address, cpus, host=host, master_timeout=timeout, **vars(self._credentials), **plan.worker_options
        )
        self._worker._ration_cpus = plan.cpu_num is not None  # as with connect(), on the script's laptop
        return self._worker

    async def _run_script(self, master: _ScriptsMaster) -> int:
        plan = self._plan
        variables = {addresses.ADDRESS_VARIABLE: master.address} | (_ray_variables() if plan.ray else {})
        # Only where the script would not find it by itself: experiment trackers record the environment.
        if self._credentials.tls:  # absolute, since the script may change its folder
            variables[tokens.TLS_VARIABLE] = self._credentials.tls
        if plan.token_file or credentials_for_own_cluster(None).token != self._credentials.token:
            variables[tokens.TOKEN_VARIABLE] = self._credentials.token
        self._script = Script(["-m" if plan.is_module else "--", plan.script, *plan.arguments], variables)
        master.script_pid, self._has_started = self._script.pid, True
        return await self._script.wait()


async def _wait_for_drains(master: Master) -> None:
    """The master's store takes the checkpoints, so it goes last. Each worker limits its own time."""
    workers, deadline = master._scheduler.workers, time.monotonic() + _SIGNAL_SPREAD_SECONDS
    while any(worker.leaving or time.monotonic() < deadline for worker in workers.values()):
        await asyncio.sleep(_POLL_SECONDS)


def _describe(master: Master, public: addresses.Address) -> str:
    status = master._scheduler.status()
    count, gpus = len(status.workers), sum(worker.total_gpus for worker in status.workers)
    assert master._monitor
    dashboard = http.url(public._replace(port=master._monitor.address.port), master._credentials)
    if sys.stderr.isatty():  # a job's output file is no place even for the view token
        dashboard = str(http.dashboard_url(dashboard, master._credentials))
    return (
        f"asyncluster: the cluster at {public} has {count} worker{'s' * (count > 1)}, "
        f"{status.total_cpus:g} CPUs and {gpus:g} GPUs. Dashboard: {dashboard}"
    )
