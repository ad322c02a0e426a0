import pytest
from actors import BlockingProbe, FutureProbe, Gate
from click.testing import CliRunner
from support import eventually, is_running

from asyncluster import ActorDiedError, sync
from asyncluster.cli import main


@pytest.fixture
def kill(blocking_cluster):
    return lambda job: CliRunner().invoke(main, ["kill", job, "--address", blocking_cluster.address])


def test_a_busy_actor_ends_for_good_and_others_go_on(kill, tmp_path):
    actor, other = FutureProbe.options(name="learner", max_restarts=5)(), BlockingProbe()
    pid, held = actor.pid().result(), actor.hold(gate := Gate(tmp_path))
    eventually(gate.is_reached)
    assert kill("learner").stdout.startswith("Killed learner")
    assert not is_running(pid)
    with pytest.raises(ActorDiedError, match="killed by `asyncluster kill`"):
        held.result()
    assert "has ended already" in kill("learner").stdout
    assert other.add_one(1) == 2


def test_one_that_waits_for_resources_ends_too(kill, blocking_cluster):
    holder = BlockingProbe.options(n_cpu=4)()
    holder.pid()
    call = FutureProbe.options(name="late")().pid()
    eventually(lambda: len(blocking_cluster.client.status().actors) == 2)
    assert kill("late").exit_code == 0
    with pytest.raises(ActorDiedError, match="killed by"):
        call.result()


def test_a_member_takes_its_gang_along(kill):
    members = sync.gang(BlockingProbe.options(max_restarts=5), 2)
    pids = members.pid()
    assert "and its gang" in kill(sync.info(members[1]).job_id[:8]).stdout
    eventually(lambda: not any(map(is_running, pids)))
    with pytest.raises(ActorDiedError, match="killed by"):
        members.pid()


def test_an_unknown_name_is_an_error(kill):
    done = kill("nobody")
    assert done.exit_code == 1 and "`asyncluster status` lists them" in done.stderr


def test_a_name_never_leads_out_of_the_namespace(kill, monkeypatch):
    default, pongs = (BlockingProbe.options(name=name)() for name in ("learner", "pong/learner"))
    assert default.add_one(1) == pongs.add_one(1) == 2
    monkeypatch.setenv("ASYNCLUSTER_NAMESPACE", "breakout")
    for name in "learner", "pong/learner":
        assert f"no actor is named '{name}' in the namespace 'breakout'" in kill(name).stderr
    assert kill(sync.info(default).job_id[:8]).stdout.startswith("Killed learner")
    monkeypatch.delenv("ASYNCLUSTER_NAMESPACE")
    assert kill("/pong/learner").stdout.startswith("Killed pong/learner")


def test_a_few_characters_of_an_id_are_not_enough(kill):
    actor = BlockingProbe()
    assert "at least 8 characters" in kill(sync.info(actor).job_id[:7]).stderr
    assert actor.add_one(1) == 2


def test_a_member_goes_by_its_gangs_name_and_its_rank(kill):
    sync.gang(BlockingProbe.options(name="team"), 2).pid()
    assert "and its gang" in kill("team[1]").stdout
