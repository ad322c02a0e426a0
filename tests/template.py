"""Fork servers that are forked from a template, which has done their imports once for the whole run.

Those imports are most of what a cluster costs to start, and hundreds of tests start one. The tests of
workers, scripts and commands start theirs in the real way.
"""

import json
import os
import signal
import socket
import subprocess
import sys

import psutil

from asyncluster._job import forkserver
from asyncluster._runtime import processes
from asyncluster._wire import forking

_start_really = processes.start_module


class Forked:
    """As much of a `subprocess.Popen` as a worker uses."""

    returncode = None

    def __init__(self, pid):
        self.pid, self._process = pid, psutil.Process(pid)

    def wait(self):
        self._process.wait()


class Template:
    def __init__(self):
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._owner, self._settings = os.getpid(), python_settings(os.environ)
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-u", "-P", __file__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **dict.fromkeys(forking.THREAD_VARIABLES, "1")},
                start_new_session=True,
            )

    def start_module(self, module, channel, *, env=None, output=None, interpreter=None):
        if (
            interpreter
            or module != forkserver.__name__
            or (os.getpid(), python_settings(env))
            != (
                self._owner,
                self._settings,
            )
        ):
            return _start_really(module, channel, env=env, output=output, interpreter=interpreter)
        socket.send_fds(
            self._socket, [json.dumps([env, os.getcwd()]).encode()], [channel.fileno(), output.fileno()]
        )
        return Forked(int(self._socket.recv(16)))

    def close(self):
        self._socket.close()
        self.process.terminate()
        self.process.wait()


def python_settings(env):
    return {name: value for name, value in env.items() if name.startswith("PYTHON")}


def serve(requests):
    import numpy  # noqa: F401

    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        request, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 2)
        if not request:
            return
        if not (pid := os.fork()):
            break
        requests.send(b"%d" % pid)
        for each in descriptors:
            os.close(each)
    requests.close()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    (env, folder), (channel, output) = json.loads(request), descriptors
    os.dup2(output, 1), os.dup2(output, 2), os.close(output), os.chdir(folder)
    os.environ.clear(), os.environ.update(env)
    sys.modules["__main__"] = type(sys)("__main__")  # as empty as under `python -c`
    forkserver.main(channel)


if __name__ == "__main__":
    serve(socket.socket(fileno=int(sys.argv[1])))
