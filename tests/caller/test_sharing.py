"""Several projects on one cluster: namespaces, and the versions of packages."""

import contextlib
import sys

import pytest
from actors import Probe
from hypothesis import given
from hypothesis import strategies as st
from support import ASYNCLUSTER, master_process, read_until, run, started, worker_process, write
from wheels import install, make_wheel

import asyncluster
from asyncluster._runtime import namespaces


@given(st.sampled_from(["", "a", "b"]), st.text("ab/", min_size=1))
def test_a_name_that_is_shown_leads_back(namespace, name):
    assert namespaces.full(namespace, namespaces.as_seen(namespace, name)) == name


@pytest.mark.parametrize("namespace", ["a/b", "a\n", "a" * 65, "asyncluster", 1])
def test_a_bad_namespace_is_refused(namespace):
    with pytest.raises((TypeError, ValueError), match="namespace"):
        asyncluster.connect(namespace=namespace)


@pytest.mark.system
async def test_each_namespace_has_its_own_actors_and_checkpoints(cluster):
    async def find(self):
        return await (await asyncluster.get_actor("learner")).value

    actors = {}
    for namespace in "", "a", "b":
        client = await asyncluster.connect(namespace=namespace)
        actors[namespace] = await Probe.options(name="learner", get_if_exists=True, n_cpu=0)(namespace)
        sha1 = await asyncluster.checkpoint(actors[namespace])
        assert (await client.store.stat("learner")).names == ("learner",)
        assert [each.sha1 for each in await client.store.history("learner")] == [sha1]
        assert await Probe.options(restore="learner")().value == namespace
        assert await Probe().run_async(find) == namespace
        assert await asyncluster.remote_function(find)(None) == namespace
        assert (await asyncluster.info(actors[namespace])).name == "learner"
    names = {actor.name for actor in (await client.status()).actors} - {None}
    assert names == {"/learner", "/a/learner", "learner"}
    assert [await (await asyncluster.get_actor(name)).value for name in sorted(names)] == ["a", "", "b"]
    with pytest.raises(LookupError, match="in the namespace 'b'"):
        await asyncluster.get_actor("a/learner")
    await asyncluster.stop(actors["b"])
    assert await Probe.options(name="learner", restore=True)().value == "b"


PROJECT = """
    import sys
    from asyncluster import sync

    @sync.remote_class(name="learner")
    class Learner:
        def version(self):
            import sample
            print("hello from", sample.VERSION)
            return sample.VERSION

    sync.connect(packages=["--no-index", sys.argv[1]], echo=False)
    learner = Learner()
    for _ in sys.stdin:
        print("version", sync.get_actor("learner").version())
"""


@pytest.mark.system
def test_two_projects_with_their_own_versions_and_names_share_a_cluster(tmp_path):
    script = write(tmp_path / "project/main.py", PROJECT)
    with contextlib.ExitStack() as stack:
        master = stack.enter_context(master_process("--cpu-num", 2))
        env, projects = {"ASYNCLUSTER_ADDRESS": master.address}, {}
        for number in "12":
            command = sys.executable, script, make_wheel(tmp_path, "sample", number)
            projects[number] = stack.enter_context(started(command, env=env | {namespaces.VARIABLE: number}))
        for number in "121":
            print(file=projects[number].stdin, flush=True)
            assert read_until(projects[number], r"version (\d)")[1] == number
        logs = *ASYNCLUSTER, "logs"
        assert run([*logs, "learner"], env=env | {namespaces.VARIABLE: "2"}).stdout == "hello from 2\n"
        assert run([*logs, "1/learner"], env=env).stdout == "hello from 1\n" * 2


VERSIONS = """
    import other_name
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def version(self):
            return other_name.VERSION

    sync.connect()
    with sync.gang(Actor, 2) as gang:
        print(*gang.version())
    print(*[actor.version() for actor in [Actor() for _ in range(5)]])
"""


@pytest.mark.system
def test_workers_that_match_come_first_and_the_others_are_warned_of_once(tmp_path):
    old, new = ({"PYTHONPATH": install(tmp_path, "sample", each, module="other_name")} for each in "12")
    with (
        master_process() as master,
        worker_process(master.address, "--cpu-num", 8, env=old),
        worker_process(master.address, "--cpu-num", 2, env=new),
    ):
        script = write(tmp_path / "project/main.py", VERSIONS)
        done = run([sys.executable, script], env=new | {"ASYNCLUSTER_ADDRESS": master.address})
    assert done.stdout == "2 2\n2 2 1 1 1\n"
    assert len(done.stderr.splitlines()) == 1 and "which has sample 1 (here 2)" in done.stderr
