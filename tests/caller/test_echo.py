import io
import os
import re
import sys
import threading

import requests
from actors import BlockingProbe, Probe
from support import eventually

import asyncluster
from asyncluster import sync


class Screen(io.StringIO):
    """Stands in for a terminal, which can be made to block."""

    def __init__(self):
        super().__init__()
        self.flowing = threading.Event()
        self.flowing.set()

    def write(self, text):
        self.flowing.wait()
        return super().write(text)


def label(actor):
    info = sync.info(actor)
    return f"({info.name or info.class_name} {info.job_id[:8]})"


def test_output_appears_in_the_creator_line_by_line_under_the_actors_name(blocking_cluster, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    actor = BlockingProbe.options(name="env")()
    actor.run(os.write, 2, b"one\r\n 1%\r100%\n\xff\nunfini")
    expected = "".join(f"{label(actor)} {line}\n" for line in ("one", "100%", "\ufffd"))
    eventually(lambda: screen.getvalue() == expected, otherwise=screen.getvalue)
    actor.run(print, "shed")
    eventually(lambda: screen.getvalue() == f"{expected}{label(actor)} unfinished\n")


def test_what_an_actors_own_actors_print_reaches_the_script_and_not_its_log(blocking_cluster, monkeypatch):
    def make_child(self):
        self.child = BlockingProbe.options(name="child")()
        self.child.run(print, "from below")

    monkeypatch.setattr(sys, "stdout", screen := Screen())
    parent = BlockingProbe()
    parent.run_on_self(make_child)
    eventually(lambda: screen.getvalue() == f"{label(sync.get_actor('child'))} from below\n")
    assert requests.get(sync.info(parent).download_url).text == ""


def test_a_flood_is_thinned_on_the_screen_alone_and_a_stuck_screen_blocks_nobody(monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Screen())
    with sync.LocalCluster(2):
        screen.flowing.clear()
        try:
            loud, quiet = BlockingProbe(), BlockingProbe()
            quiet.run(print, "a word")
            loud.run(lambda: print("\n".join(map(str, range(1_000_000)))))
            assert len(requests.get(sync.info(loud).download_url).text.split()) == 1_000_000
            last_lines = [f"{label(quiet)} a word", f"{label(loud)} 999999"]
        finally:
            screen.flowing.set()
    shown = screen.getvalue().splitlines()
    assert len(shown) < 100_000 and set(last_lines) <= set(shown)
    assert re.search(r"\[[\d,]+ bytes not shown; see `asyncluster logs \w{8}`\]", screen.getvalue())


async def test_echo_can_be_turned_off(monkeypatch, capsys):
    async with asyncluster.Master(0) as master, asyncluster.Worker(master.address, 1):
        for variable, echo, shown in [("", False, False), ("0", None, False), ("0", True, True)]:
            monkeypatch.setenv("ASYNCLUSTER_ECHO", variable)
            async with asyncluster.connect(master.address, echo=echo):
                await Probe().run(print, "hello")
            assert ("hello" in capsys.readouterr().out) == shown


def test_output_can_go_to_stderr(blocking_cluster, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := Screen())
    monkeypatch.setattr(sys, "stderr", err := Screen())
    sync.connect(echo="stderr")
    (actor := BlockingProbe()).run(print, "aside")
    eventually(lambda: err.getvalue() == f"{label(actor)} aside\n")
    assert out.getvalue() == ""
