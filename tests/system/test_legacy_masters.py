import pytest
from support import ASYNCLUSTER, descendants, master_process, run

import asyncluster
from asyncluster.compat import parl


@parl.remote_class
class Actor:
    def add_one(self, value):
        return value + 1


def test_exit_and_disconnect_return_after_the_master_was_killed():
    with master_process() as master:
        worker = parl.Worker(master.address, 1)
        parl.connect(master.address)
        actor = Actor()
        master.kill()
        master.wait()
        assert actor.add_one(1) == 2
        parl.disconnect()
        worker.exit()
        worker.run()
    assert not descendants()


def test_an_absent_master_is_an_error_and_not_a_long_wait(tmp_path):
    with master_process() as master:
        worker = parl.Worker(master.address, 1)
        parl.connect(master.address)
        master.kill()
        master.wait()
        with pytest.raises(parl.exceptions.RemoteError, match="lost the master"):
            Actor()
        worker.run()
    with pytest.raises(asyncluster.NotConnectedError, match="cannot join"):
        parl.connect(master.address)
    parl.disconnect()
    done = run([*ASYNCLUSTER, "xparl", "connect", "--address", master.address], check=False, cwd=tmp_path)
    assert done.returncode == 1 and "cannot join" in done.stderr
