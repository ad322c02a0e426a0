import asyncio
import contextlib
import gc
import inspect
import logging
import os
import signal
import socket
import sys

import psutil
import pytest
from hypothesis import HealthCheck, settings
from support import PERMANENT, descendants, descriptors, eventually
from template import Template

import asyncluster
from asyncluster import sync
from asyncluster._runtime import io_thread, processes
from asyncluster._worker import hardware

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background commands with it ignored


async def _use_a_transport():
    """The I/O thread lasts as long as the process, and so does the spare descriptor that libuv then opens."""
    ours, theirs = socket.socketpair()
    with theirs:
        transport, _ = await asyncio.get_running_loop().connect_accepted_socket(asyncio.Protocol, ours)
        transport.close()
        await asyncio.sleep(0)


@pytest.fixture(scope="session", autouse=True)
def own_settings(tmp_path_factory):
    """Keep the tests away from the user's token and cluster."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("config")))
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        patch.setattr("tempfile.tempdir", None)
        for name in (
            "ASYNCLUSTER_ADDRESS",
            "ASYNCLUSTER_ECHO",
            "ASYNCLUSTER_POST_MORTEM",
            "ASYNCLUSTER_TOKEN",
            "ASYNCLUSTER_TLS",
            "CUDA_VISIBLE_DEVICES",
        ):
            patch.delenv(name, raising=False)
        io_thread.block(_use_a_transport())
        if hardware.find_gpus(None) and (torch := sys.modules.get("torch")) and torch.cuda.is_available():
            torch.ones(1, device="cuda", requires_grad=True).sum().backward()  # drivers keep descriptors too
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections(own_settings):
    """The collection after each test need not look at what earlier modules have imported and cached."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def template(own_settings):
    with contextlib.closing(Template()) as running:
        PERMANENT.add(running.process.pid)
        yield running


@pytest.fixture(autouse=True)
def quick_fork_servers(template, request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("worker", "system", "gpu"):
            patch.setattr(processes, "start_module", template.start_module)
        yield


class ErrorLog(logging.Handler):
    def __init__(self):
        super().__init__(logging.ERROR)
        self.messages = []

    def emit(self, record):
        self.messages.append(self.format(record))


@pytest.fixture(autouse=True)
def logged_errors(template):
    """Fail on a leaked process, descriptor or task, and on an error that was only logged.

    A test that expects such errors takes them out of this list.
    """

    def new_descriptors():
        return sorted(map(os.path.realpath, descriptors() - before)), psutil.Process().net_connections("all")

    def io_tasks():
        async def others():
            return asyncio.all_tasks() - {asyncio.current_task()}

        return io_thread.block(others())

    def own_folders():
        return {name for name in os.listdir(os.environ["TMPDIR"]) if name.startswith("asyncluster-")}

    log, before, folders = ErrorLog(), descriptors(), own_folders()
    logging.getLogger().addHandler(log)
    yield log.messages
    gc.collect()
    try:
        eventually(lambda: not descendants(), seconds=5, otherwise=descendants)
        eventually(lambda: len(descriptors()) <= len(before), seconds=5, otherwise=new_descriptors)
        eventually(lambda: not io_tasks(), seconds=5, otherwise=io_tasks)
        # The cluster of a script that was killed is no descendant any more, and may still be clearing up.
        eventually(lambda: own_folders() <= folders, seconds=5, otherwise=own_folders)
        assert not log.messages
    finally:
        logging.getLogger().removeHandler(log)
        sync.disconnect()
        for process in descendants():
            process.kill()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Have each async test check that it leaves no task of its own behind."""
    test = item.obj
    if inspect.iscoroutinefunction(test):

        async def checked(*args, **kwargs):
            before = asyncio.all_tasks()
            await test(*args, **kwargs)
            left = [task for task in asyncio.all_tasks() - before if not _serves_a_fixture(task)]
            assert not left

        item.obj = checked
    return (yield)


def _serves_a_fixture(task):
    """A `cluster` fixture's servers outlive the test's body, and check themselves as they stop."""
    owner = task.get_coro().__qualname__.partition(".")[0]
    return owner in (
        "Worker",
        "Hosting",
        "MasterStore",
        "StoreServer",
        "Listener",
        "Pool",
        "_Built",
        "Master",
        "Inspector",
        "Values",
        "ValuePeers",
        "enforce",
        "Observer",
        "HttpPort",
        "_Acceptor",
        "RequestHandler",
        "keep_fresh",
    )


@pytest.fixture
async def cluster():
    async with asyncluster.LocalCluster(cpu_num=4) as running:
        yield running
    assert not [task for task in asyncio.all_tasks() if _serves_a_fixture(task)]


@pytest.fixture
def blocking_cluster():
    with sync.LocalCluster(cpu_num=4) as running:
        yield running
