"""Hosts with names and addresses of their own, and no route to anywhere else. Needs root."""

import contextlib
import os
import secrets
import shutil
import signal

from support import is_running, run


def require(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    assert not missing, f"not on PATH: {', '.join(missing)}; .ci/run installs them"


class Lan:
    def __init__(self, addresses):
        self._addresses = addresses
        self._namespaces = {host: f"asyncluster-{secrets.token_hex(4)}-{host}" for host in addresses}

    def on(self, host, *command):
        """Return ``command``, to be run on that host."""
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', host]
        return ["ip", "netns", "exec", self._namespaces[host], *named, *command]

    def processes(self):
        listed = (run(["ip", "netns", "pids", name]).stdout.split() for name in self._namespaces.values())
        return {int(pid) for pids in listed for pid in pids if is_running(int(pid))}

    @contextlib.contextmanager
    def running(self):
        """The first host has the bridge. Whatever still runs on any of them at the end is killed."""
        require("ip", "unshare", "hostname")
        with contextlib.ExitStack() as stack:
            for name in self._namespaces.values():
                run(["ip", "netns", "add", name])
                stack.callback(run, ["ip", "netns", "delete", name])
            stack.callback(self._kill_all)
            first, *others = self._namespaces
            self._configure(first, "link add eth0 type bridge")
            for host in others:
                cable = f"link add to-{host} type veth peer eth0 netns {self._namespaces[host]}"
                self._configure(first, cable, f"link set to-{host} master eth0 up")
            for host, address in self._addresses.items():
                self._configure(
                    host, f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"
                )
            yield self

    def _configure(self, host, *commands):
        run(["ip", "-n", self._namespaces[host], "-batch", "-"], input="\n".join(commands) + "\n")

    def _kill_all(self):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
