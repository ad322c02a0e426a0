"""What an actor's process takes over from the script: logging, warning filters, and `connect(setup=)`."""

import os
import re
import threading

import pytest
from actors import Probe
from support import run_script, write

import asyncluster
from asyncluster import SerializationError

ACTOR = """
import logging, sys, warnings
from asyncluster import sync

@sync.remote_class
class Actor:
    def run(self, function):
        return function()
"""


def logged(folder, settings, action):
    """Return the lines that an actor writes, where the script has made those settings."""
    source = f"{ACTOR}{settings}\nwith sync.connect():\n    Actor().run(lambda: {action} and None)"
    return re.findall(r"^\(Actor \w+\) (.*)", run_script(folder, source), re.M)


def test_levels_and_the_format_hold(tmp_path):
    settings = """
logging.basicConfig(level="INFO", format="{name}|{message}", style="{", filename="script.log")
logging.getLogger("noisy").setLevel("ERROR")
logging.getLogger("deep").setLevel("DEBUG")
"""
    action = "[logging.getLogger(n).log(l, l) for n in ('train', 'noisy', 'deep') for l in (10, 20)]"
    assert logged(tmp_path, settings, action) == ["train|20", "deep|10", "deep|20"]


def test_an_actors_own_basic_config_takes_over(tmp_path):
    action = "[logging.basicConfig(format='own %(message)s'), logging.info('once')]"
    assert logged(tmp_path, "logging.basicConfig(level='INFO')", action) == ["own once"]


def test_a_librarys_own_handler_is_left_to_it(tmp_path):
    settings = """
trace = logging.getLogger("library.trace")
trace.propagate, trace.level = False, 10
trace.addHandler(type("Quiet", (logging.Handler,), {"__module__": "library.tracing"})())
"""
    assert logged(tmp_path, settings, "[logging.getLogger('library.trace').debug('x'), print('y')]") == ["y"]


def test_a_logger_has_the_class_that_its_library_chooses_and_no_handlers(tmp_path):
    library = """
    import logging

    logging.setLoggerClass(type("Own", (logging.Logger,), {}))
    log = logging.getLogger("library")
    if not log.handlers:
        log.addHandler(logging.FileHandler("library.log"))
    """
    write(tmp_path / "library.py", library)
    action = "print(type(library.log).__name__, library.log.level, type(library.log.handlers[0]).__name__)"
    assert logged(tmp_path, "import library; library.log.setLevel(7)", action) == ["Own 7 FileHandler"]


def test_a_level_holds_for_the_loggers_below_and_a_missing_field_loses_no_record(tmp_path):
    settings = """
logging.basicConfig(format="%(rank)s %(message)s")
logging.addLevelName(15, "DETAIL")
logging.getLogger("train").setLevel(15)
"""
    assert logged(tmp_path, settings, "logging.getLogger('train.loop').log(15, 'x')") == [
        "DETAIL:train.loop:x"
    ]


def test_the_format_holds_for_the_functions_of_the_module(tmp_path):
    settings = "logging.basicConfig(level='INFO', format='> %(message)s')"
    assert logged(tmp_path, settings, "[logging.info('a'), logging.info('b')]") == ["> a", "> b"]


def test_warning_filters_hold(tmp_path):
    source = f"""{ACTOR}
class Strict(UserWarning): pass
warnings.filterwarnings("ignore", "harmless")
warnings.filterwarnings("error", category=Strict)
with sync.connect():
    actor = Actor()
    actor.run(lambda: __import__("pickle").dumps(warnings.filters))  # as scikit-learn does for its workers
    actor.run(lambda: warnings.warn("Harmless, really"))
    try:
        actor.run(lambda: warnings.warn("no", Strict))
    except Strict:
        print("raised")
"""
    assert run_script(tmp_path, source) == "raised\n"


async def test_setup_runs_once_before_the_constructor_and_in_the_actors_of_actors(cluster):
    def setup():
        os.environ["SETUPS"] = os.environ.get("SETUPS", "") + str(os.getpid())

    class Reader:
        def __init__(self):
            self.is_set_up = os.environ["SETUPS"] == str(os.getpid())

    async def nested(self):
        return await asyncluster.remote_class(Reader)().is_set_up

    await asyncluster.connect(setup=setup)
    assert await asyncluster.remote_class(Reader)().is_set_up
    assert await Probe().run_async(nested)
    assert "SETUPS" not in os.environ


async def test_a_failure_of_setup_is_that_of_the_constructor(cluster):
    await asyncluster.connect(setup=lambda: {}["missing"])
    with pytest.raises(KeyError, match="missing"):
        await Probe()


def test_a_setup_that_cannot_work_is_refused_at_once():
    async def coroutine_function():
        pass

    lock = threading.Lock()
    with pytest.raises(TypeError, match="without calling it"):
        asyncluster.connect(setup=3)
    with pytest.raises(TypeError, match="async def"):
        asyncluster.connect(setup=coroutine_function)
    with pytest.raises(SerializationError, match="the variable lock"):
        asyncluster.connect(setup=lambda: lock)


@pytest.mark.parametrize("name", ["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"])
async def test_one_thread_variable_sets_them_all(cluster, name):
    def counts():
        return {value for key, value in os.environ.items() if key.endswith("_NUM_THREADS")}

    assert await Probe.options(env={name: "3"})().run(counts) == {"3"}
