"""Hosts that each have a home folder of their own and a real sshd. Needs root."""

import contextlib
import shutil

from lan import Lan, require
from support import eventually, run, started, write

ADDRESSES = {"laptop": "10.80.0.1", "node1": "10.80.0.2", "node2": "10.80.0.3", "node3": "10.80.0.4"}
NODES = "node1", "node2", "node3"

# ssh and sshd take the home folder from /etc/passwd. `ip netns exec` has made the mounts private.
ENTER = """
    mount --bind "$0/passwd" /etc/passwd && mount --bind "$0/shadow" /etc/shadow &&
    mount -t tmpfs none /run && mkdir /run/sshd &&
    exec env -u XDG_CONFIG_HOME HOME="$0" "$@"
"""


class SshSite:
    """``ssh nodeN`` works on the laptop. ``dead`` has an address at which nothing answers."""

    def __init__(self, folder):
        self.folder, self.lan = folder, Lan(ADDRESSES)
        self.config = folder / "laptop/.ssh/config"

    def on(self, host, *command):
        return self.lan.on(host, "sh", "-c", ENTER, self.folder / host, *command)

    def leftovers(self):
        return self.lan.processes() - self._daemons

    @contextlib.contextmanager
    def running(self):
        require("ssh", "sshd", "ssh-keygen")
        self._make_homes()
        with self.lan.running(), contextlib.ExitStack() as stack:
            for node in NODES:
                command = shutil.which("sshd"), "-D", "-f", self.folder / "sshd_config"
                stack.enter_context(started(self.on(node, *command)))
            for node in NODES:
                ask = self.on("laptop", "ssh", "-oStrictHostKeyChecking=accept-new", node, "true")
                eventually(lambda ask=ask: run(ask, check=False).returncode == 0)
            eventually(lambda: len(self.lan.processes()) == len(NODES))
            self._daemons = self.lan.processes()
            yield self

    def _make_homes(self):
        folder = self.folder
        for host in ADDRESSES:
            users = f"root:*:0:0::{folder / host}:/bin/bash\nsshd:*:100:65534::/run/sshd:/bin/false\n"
            write(folder / host / "passwd", users)
            write(folder / host / "shadow", "root:*:::::::\n")  # no password, and not locked
        names = "".join(f"Host {host}\n  HostName {address}\n" for host, address in ADDRESSES.items())
        write(self.config, f"{names}Host dead\n  HostName 10.80.0.99\n")
        for key in folder / "host_key", folder / "laptop/.ssh/id_ed25519":
            run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key])
        for node in NODES:
            write(folder / node / ".ssh/authorized_keys", (folder / "laptop/.ssh/id_ed25519.pub").read_text())
        settings = f"HostKey {folder}/host_key\nPidFile none\nStrictModes no\nSetEnv TMPDIR={folder}/tmp\n"
        write(folder / "sshd_config", settings)
        (folder / "tmp").mkdir()
