import json
import os
import pickle
import socket
import threading

import psutil
import pytest
import requests
from legacy import Actor, Eager, Talker, running
from support import descendants, eventually, free_port, run_script

import asyncluster
from asyncluster.compat import parl
from asyncluster.compat.parl import exceptions

PREAMBLE = """
    import multiprocessing, os, signal, threading, time
    from asyncluster.compat import parl

    @parl.remote_class
    class Actor:
        def add_one(self, value):
            return value + 1

    def start(cpu_num):
        master = parl.Master(port=0)
        threading.Thread(target=master.run).start()
        worker = parl.Worker(f"localhost:{master.port}", cpu_num)
        parl.connect(f"localhost:{master.port}")
        return master, worker
"""


def get(url, **query):
    with requests.Session() as session:
        session.trust_env = False
        return session.get(url, params=query, timeout=20)


def test_the_cluster_survives_the_killing_of_all_jobs_and_lets_the_interpreter_exit(tmp_path):
    source = """
    import psutil

    master, worker = start(4)
    while not worker.job_buffer.full():
        time.sleep(0.01)
    assert master.cpu_num == 4
    (fork_server,) = psutil.Process().children()
    jobs = fork_server.children()
    assert len(jobs) == 4
    for job in jobs:
        os.kill(job.pid, signal.SIGKILL)
    actor = Actor()
    print(actor.add_one(1))
    master.exit()
    worker.exit()
    assert not psutil.Process().children()
    """
    assert run_script(tmp_path, PREAMBLE + source, timeout=14) == "2\n"  # less than any shutdown timeout


def test_child_processes_connect_by_themselves(tmp_path):
    source = """
    def create_actors(parents_id):
        for number in range(3):
            assert Actor().add_one(number) == number + 1
        assert parl.get_global_client().client_id != parents_id

    if __name__ == "__main__":
        master, worker = start(2)
        own_id = parl.get_global_client().client_id
        children = [multiprocessing.Process(target=create_actors, args=[own_id]) for _ in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()
        create_actors(None)
        print([child.exitcode for child in children])
        worker.exit()
        master.exit()
        parl.disconnect()
    """
    assert run_script(tmp_path, PREAMBLE + source) == "[0, 0]\n"


def test_logs_are_listed_and_served_after_their_actors_have_gone(capsys):
    log_port, monitor_port = free_port(), free_port()
    with running(1, log_server_port=log_port, master_options={"monitor_port": monitor_port}) as master:
        client = parl.get_global_client()
        for number in range(2):
            Talker(number).talk()
        eventually(lambda: client.actor_num == 0)
        jobs = pickle.loads(master._get_status())["client_jobs"][client.client_id]
        assert list(jobs.values()) == [f"127.0.0.1:{log_port}"] * 2
        assert get(f"http://127.0.0.1:{log_port}/get-log").status_code == 400
        listed = get(master.monitor_url + f"/get-jobs?client_id={client.client_id}").json()
        assert {job["job_id"] for job in listed} == set(jobs)
        for number, job in enumerate(listed):
            output, server = f"built {number}\nsaid {number}\n", f"http://{jobs[job['job_id']]}"
            assert get(f"{server}/get-log", job_id=job["job_id"]).json()["log"] == output
            assert get(f"{server}/download-log", job_id=job["job_id"]).text == output
            assert get(job["log_url"]).json()["log"] == get(job["download_url"]).text == output
        assert client.log_monitor_url.endswith(f":{monitor_port}/logs?client_id={client.client_id}")
        assert capsys.readouterr().out == ""
        parl.disconnect()
        assert pickle.loads(master._get_status())["client_jobs"][client.client_id].keys() == jobs.keys()


def test_a_job_is_listed_before_its_constructor_returns(tmp_path):
    with running(1) as master:
        client = parl.get_global_client()
        assert master.monitor_url is None is client.log_monitor_url
        status = pickle.loads(master._get_status())
        assert status.keys() == {"workers", "clients", "client_jobs"}
        assert not status["client_jobs"][client.client_id]
        actor = Eager(gate=tmp_path / "gate")
        eventually(lambda: pickle.loads(master._get_status())["client_jobs"][client.client_id])
        (tmp_path / "gate").touch()
        assert actor.value == 0


def test_connecting_again_is_ignored_and_the_client_counts_its_actors():
    with running(2, connect=False) as master:
        assert parl.connect(master.address) is None
        client = parl.get_global_client()
        count = client.actor_num
        parl.connect(f"localhost:{master.port + 1}", distributed_files=["no such file"])
        assert parl.get_global_client() is client
        actors = [Actor(), Actor()]
        assert count.value == count == int(count) == 2 and 1 < count <= 2 and count != 3
        actors.pop()
        eventually(lambda: count == 1)
        parl.disconnect()
        parl.disconnect()
        assert count == 0 and master.cpu_num == 2
        with pytest.raises(AssertionError):
            Actor()
        parl.connect(master.address)
        assert parl.get_global_client().client_id != client.client_id
        assert Actor().add_one(1) == 2


@pytest.mark.parametrize("order", ["master worker client", "worker client master", "client master worker"])
def test_everything_ends_in_any_order(order):
    with running(1) as master:
        waiting = threading.Thread(target=master.worker.run)
        waiting.start()
        actor = Actor()
        assert waiting.is_alive()
        steps = {"master": master.exit, "worker": master.worker.exit, "client": parl.disconnect}
        for name in order.split():
            steps[name]()
            with pytest.raises(exceptions.RemoteError):
                actor.add_one(1)
        waiting.join()
        assert (master.cpu_num, master.gpu_num, master.worker_num) == (0, 0, 0)
        assert not descendants()


def listening_hosts(port):
    return {each.laddr.ip for each in psutil.Process().net_connections() if each.laddr.port == port}


def test_the_master_binds_loopback_at_construction_and_any_thread_ends_it(monkeypatch):
    port = free_port()
    master = parl.Master(str(port))
    assert listening_hosts(port) == {"127.0.0.1"}
    with pytest.raises(asyncluster.ResourceError, match=str(port)):
        parl.Master(port)
    with pytest.raises(ValueError, match="'cpu' or 'gpu'"):
        parl.Master(port, device="tpu")
    ender = threading.Timer(0, master.exit)
    ender.start()
    master.run()
    ender.join()
    monkeypatch.setenv("ASYNCLUSTER_HOST", "::1")
    master = parl.Master(0)
    assert listening_hosts(master.port) == {"::1"}
    master.exit()


def test_the_token_is_checked(monkeypatch):
    master = parl.Master(0)
    monkeypatch.setenv("ASYNCLUSTER_TOKEN", "another")
    with pytest.raises(asyncluster.AuthenticationError):
        parl.connect(f"localhost:{master.port}")
    with pytest.raises(AssertionError):
        Actor()
    master.exit()


def test_the_cluster_monitor_is_live():
    with running(2) as master:
        monitor = parl.ClusterMonitor(master.address)
        kept = monitor.data
        second = parl.Worker(master.address)
        cpus = master.cpu_num
        assert master.worker_num == 2 and 2 < cpus <= 2 + os.cpu_count()
        actor = Actor()
        eventually(lambda: kept["total_vacant_cpus"] == cpus - 1)
        eventually(lambda: all(worker["used_memory"] > 0 for worker in monitor.data["workers"]))
        data = monitor.data
        assert [worker["hostname"] for worker in data["workers"]] == ["Master", socket.gethostname()]
        assert sum(worker["used_cpus"] for worker in data["workers"]) == 1
        assert sum(worker["vacant_cpus"] for worker in data["workers"]) == data["total_cpus"] - 1 == cpus - 1
        first = data["workers"][0]
        total = psutil.virtual_memory().total / 2**30
        assert first["used_memory"] + first["vacant_memory"] == pytest.approx(total, abs=0.02)
        (client,) = data["clients"]
        assert (client["client_hostname"], client["actor_num"]) == (socket.gethostname(), 1)
        assert isinstance(client["file_path"], str)
        assert len(data["client_jobs"][parl.get_global_client().client_id]) == 1
        assert json.loads(monitor.get_data())["clients"] == monitor.get_data()["clients"] == [client]
        del actor
        second.exit()
        eventually(lambda: monitor.data["total_cpus"] == 2)
    assert monitor.data["total_cpus"] == 2  # the last that it saw
