import sys

from support import run, run_script, write

SCRIPT = """
    import os, pathlib
    from asyncluster.compat import parl
    from {package}simulator import Simulator

    master = parl.Master(0)
    worker = parl.Worker(f"localhost:{{master.port}}", 1)
    parl.connect(f"localhost:{{master.port}}")
    pathlib.Path("game/simulator.py").write_text("raise SystemExit('edited after connecting')")
    (client,) = parl.ClusterMonitor(f"localhost:{{master.port}}").data["clients"]
    print(*Simulator().look(), client["file_path"])
    master.exit()
    worker.exit()
"""
SIMULATOR = """
    import glob, os
    from asyncluster.compat import parl

    @parl.remote_class
    class Simulator:
        def look(self):
            assert __file__.startswith(os.getcwd())
            return sorted(glob.glob("**/*.*", recursive=True))
"""


def test_the_modules_beside_the_script_are_taken_as_they_were_at_connect(tmp_path):
    write(tmp_path / "game/train.py", SCRIPT.format(package=""))
    write(tmp_path / "game/simulator.py", SIMULATOR)
    write(tmp_path / "game/notes.txt", "")
    write(tmp_path / "elsewhere.py", "")
    done = run([sys.executable, "-B", "game/train.py"], cwd=tmp_path)
    assert done.stdout.split() == ["simulator.py", "train.py", str(tmp_path / "game")]


def test_a_script_that_is_run_as_a_module_brings_its_package(tmp_path):
    write(tmp_path / "game/__init__.py", "")
    write(tmp_path / "game/train.py", SCRIPT.format(package="."))
    write(tmp_path / "game/simulator.py", SIMULATOR)
    done = run([sys.executable, "-B", "-m", "game.train"], cwd=tmp_path)
    assert done.stdout.split()[:-1] == ["game/__init__.py", "game/simulator.py", "game/train.py"]


def test_a_spawned_child_connects_by_itself_and_has_the_snapshot(tmp_path):
    source = """
    import multiprocessing, os
    from asyncluster.compat import parl

    @parl.remote_class
    class Reader:
        def read(self):
            return open("level.txt").read()

    def read_level(parents_id):
        print(Reader().read(), parl.get_global_client().client_id != parents_id)

    if __name__ == "__main__":
        master = parl.Master(port=0)
        worker = parl.Worker(f"localhost:{master.port}", 1)
        parl.connect(f"localhost:{master.port}", distributed_files=["level.txt"])
        os.remove("level.txt")
        own_id = parl.get_global_client().client_id
        child = multiprocessing.get_context("spawn").Process(target=read_level, args=[own_id])
        child.start()
        child.join()
        master.exit()
        worker.exit()
    """
    write(tmp_path / "level.txt", "easy")
    assert run_script(tmp_path, source) == "easy True\n"
