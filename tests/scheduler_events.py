"""Messages for tests that drive the scheduler."""

from asyncluster import ClientInfo
from asyncluster._wire import messages as m


def worker_hello(cpus, gpus=(), python="3.x", **resources):
    return m.WorkerHello(python, "host", 1, "10.0.0.1", 1, cpus, True, gpus, resources)


def client_hello(name="c", python="3.x"):
    return m.ClientHello(python, ClientInfo(client_id=name, hostname="host", pid=1, script=""), None)


def create(job_id, n_cpu=1, n_gpu=0, name=None, detached=False, timeout=300, restarts=0, **resources):
    spec = m.JobSpec(n_cpu, None, 1, {}, m.LocalCode("", (), ""), None)
    return m.Create(
        m.ActorRef(job_id, "A", (), "async", 1, 1, max_restarts=restarts, name=name),
        spec,
        n_gpu,
        resources,
        detached,
        timeout,
    )
