import json
import re
import sys

from support import ROOT, run, write


def test_the_documented_setting_measures_actors_and_functions(tmp_path):
    setting = re.search(r"```toml\n(.*?)```", (ROOT / "docs/debugging.md").read_text(), re.S)[1]
    write(tmp_path / "pyproject.toml", setting)
    script = """\
    from asyncluster import sync

    @sync.remote_class
    class Actor:
        def called(self):
            return 1

        def never_called(self):
            return 2

    @sync.remote_function
    def function():
        return 3

    with sync.connect():
        print(Actor().called(), function())
    """
    write(tmp_path / "script.py", script)
    for words in ["run", "script.py"], ["combine"], ["json", "--include=script.py"]:
        run([sys.executable, "-m", "coverage", *words], cwd=tmp_path)
    assert json.loads((tmp_path / "coverage.json").read_text())["files"]["script.py"]["missing_lines"] == [9]
