"""A real Slurm: a login host with the controller, and two nodes, each host in namespaces of its own."""

import contextlib
import os
import subprocess

from lan import Lan, require
from support import eventually, run, write

ADDRESSES = {"login": "10.78.0.1", "n1": "10.78.0.2", "n2": "10.78.0.3"}
NODES = ["n1", "n2"]

# The nodes' names resolve nowhere, so that only NodeAddr leads to them. Each has two CPUs, to which
# no job is confined, and two files that stand for GPUs.
CONFIGURATION = """
    ClusterName=trial
    SlurmctldHost=login({login})
    NodeName=n1 NodeAddr={n1} CPUs=2 Gres=gpu:2
    NodeName=n2 NodeAddr={n2} CPUs=2 Gres=gpu:2
    PartitionName=all Nodes=ALL Default=YES
    GresTypes=gpu
    SelectType=select/cons_tres
    SelectTypeParameters=CR_CPU
    SchedulerParameters=batch_sched_delay=0,sched_interval=1
    SlurmdParameters=config_overrides
    ProctrackType=proctrack/linuxproc
    SlurmUser=root
    AuthInfo=socket={folder}/munge.socket
    StateSaveLocation={folder}
    SlurmdSpoolDir={folder}/spool-%n
    SlurmctldPidFile={folder}/controller.pid
    SlurmdPidFile={folder}/%n.pid
    MailProg=/bin/true
"""


class Slurm:
    def __init__(self, folder):
        self.folder = folder

    def on(self, host, *command):
        """Return ``command``, to be run on that host."""
        return self._lan.on(host, "env", f"SLURM_CONF={self.folder}/slurm.conf", *command)

    def ask(self, *command, **options):
        return run(self.on("login", *command), **options).stdout

    def leftovers(self):
        """Return the ids of all processes on the three hosts, but for the daemons."""
        return self._lan.processes() - self._daemons

    @contextlib.contextmanager
    def running(self):
        require("munged", "slurmctld", "slurmd", "srun")
        with contextlib.ExitStack() as stack:
            self._lan = stack.enter_context(Lan(ADDRESSES).running())
            self._configure()
            files = {"key-file": "key", "socket": "socket", "pid-file": "pid", "seed-file": "seed"}
            flags = [f"--{flag}={self.folder}/munge.{suffix}" for flag, suffix in files.items()]
            self._start(stack, "login", "munged", "--foreground", "--force", *flags)
            eventually((self.folder / "munge.socket").exists, otherwise=self.log)
            self._start(stack, "login", "slurmctld", "-D")
            eventually(lambda: "Running as primary" in self.log(), otherwise=self.log)
            for node in NODES:
                self._start(stack, node, "slurmd", "-D", "-N", node)
            eventually(self.is_idle, otherwise=self.log)
            self._daemons = self._lan.processes()
            yield self

    def is_idle(self):
        return self.ask("sinfo", "--noheader", "--format=%D %T") == "2 idle\n"

    def log(self):
        return (self.folder / "daemons.log").read_text()

    def _configure(self):
        write(self.folder / "slurm.conf", CONFIGURATION.format(folder=self.folder, **ADDRESSES))
        write(self.folder / "gres.conf", f"Name=gpu File={self.folder}/gpu[0-1]\n")
        # No cgroup is used. Left to choose, slurmd looks for them, and with version 2 for systemd.
        write(self.folder / "cgroup.conf", "CgroupPlugin=cgroup/v1\n")
        for name in ("gpu0", "gpu1"):
            (self.folder / name).symlink_to(os.devnull)
        for node in NODES:
            (self.folder / f"spool-{node}").mkdir()
        (self.folder / "munge.key").touch(0o600)
        (self.folder / "munge.key").write_bytes(os.urandom(128))

    def _start(self, stack, host, *command):
        with open(self.folder / "daemons.log", "a") as log:
            daemon = subprocess.Popen(
                self.on(host, *command), stdin=subprocess.DEVNULL, stdout=log, stderr=log
            )
        stack.enter_context(daemon)
        stack.callback(daemon.kill)
