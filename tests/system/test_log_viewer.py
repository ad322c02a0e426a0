"""Actors' logs on the dashboard and on /logs, in headless Chromium."""

import os
import re
import signal
import sys
import threading
import time

import pytest
import requests
from actors import BlockingProbe
from browsing import MARKUP, check_fits, check_is_in_full_view, fact, lines, log_status, rows, visit
from playwright.sync_api import expect
from support import ASYNCLUSTER, eventually, run

from asyncluster import NotConnectedError, sync
from asyncluster._wire.inquiries import Inquirer

pytestmark = pytest.mark.timeout(300)  # most of them go through three pages


def search(page, words):
    page.get_by_label("Search the log").fill(words)


def test_the_log_is_all_lives_with_their_causes_and_last_lines_outlast_a_worker(pages, tmp_path):
    def check(*expected):
        for page in [*pages, *others]:
            expect(lines(page)).to_have_text([re.compile(each) for each in expected])

    with sync.Master(0, monitor_port=0, store=tmp_path) as master, sync.connect(master.address) as client:
        monitor, others = master._service.monitor_url, [page.context.browser.new_page() for page in pages[:1]]
        logs_page = f"{monitor}/logs?client_id={client.client_id}"
        with sync.Worker(master.address, 1):
            actor = BlockingProbe.options(max_restarts=-1, name="learner")()
            actor.run(os.write, 1, b"one\nunfinished")
            visit(pages, master._service.dashboard_url, actor)
            visit(others, logs_page)
            check("^one$", "^unfinished$")
            os.kill(sync.info(actor).pid, signal.SIGKILL)
            eventually(lambda: sync.info(actor).restarts and sync.info(actor).state == "alive")
            actor.run(print, "two")
            killed = r"^Life 1 on \S+-1 was killed by SIGKILL", r"^Life 2 began on \S+-1, as pid \d+$"
            check("^one$", "^unfinished$", *killed, "^two$")
            assert requests.get(sync.info(actor).download_url).content == b"one\nunfinishedtwo\n"
        for page in [*pages, *others]:
            expect(log_status(page)).to_contain_text("Not running just now")
            expect(page.locator("#detail-state")).to_have_text("restarting")
            expect(page.locator("#cause")).to_contain_text("Before its last restart, it was moved off")

        with sync.Worker(master.address, 1):
            actor.run(print, MARKUP)
            moved = r"^Life 2 on \S+-1 was moved off its worker", r"^Life 3 began on \S+-2", re.escape(MARKUP)
            check("^one$", "^unfinished$", *killed, "^two$", *moved)
            expect(rows(others[0])).to_contain_text("alive ↻2")
            expect(log_status(others[0])).to_contain_text("Live")

            visit(pages, logs_page)
            held = "has left the cluster. These are the last lines that the master holds"
            check_lines = [held, "^one$", "^unfinished$", *killed, held, "^two$", *moved]
            for page in pages:
                expect(lines(page)).to_have_text([re.compile(each) for each in check_lines])
                expect(page.locator("#detail-state")).to_have_text("alive")
                check_fits(page, "logs")
                check_is_in_full_view(page.get_by_role("button", name="Close"))
                page.get_by_role("button", name="Close").click()
                expect(page.locator("#detail")).to_be_hidden()
                rows(page).click()
            with page.expect_download() as download:
                page.get_by_role("link", name="Download").click()
            written = f"one\nunfinishedtwo\n{MARKUP}\n"
            assert download.value.path().read_text() == written
            printed = run([*ASYNCLUSTER, "logs", "learner", "--address", master.address])
            assert printed.stdout == written
            marks = re.findall(r"^--- Life (\d) (?:on \S+ )?(began|was \w+)", printed.stderr, re.M)
            assert marks == [("1", "was killed"), ("2", "began"), ("2", "was moved"), ("3", "began")]

            second = BlockingProbe.options(name="second", n_cpu=0)()
            sync.kill(actor)
            for page in pages:
                expect(rows(page).locator(".name")).to_have_text(["learner", "second"])
                expect(log_status(page)).to_contain_text("The log has ended")
                expect(page.locator("#cause")).to_have_text("It was killed by kill()")
            sync.stop(second)


def test_bars_collapse_as_in_a_terminal_and_hide_nothing(pages):
    def train():
        from rich.console import Console
        from rich.progress import Progress
        from tqdm import tqdm

        eager = {"mininterval": 0, "miniters": 1, "ncols": 100}
        print("\x1b[1;33mWarning:\x1b[0m \x1b]8;;http://127.0.0.1/\x1b\\mind\x1b]8;;\x1b\\ the rate\x1b(B")
        for _ in tqdm(range(15_000), desc="steps", colour="green", **eager):
            pass
        for _ in tqdm(range(3), desc="epochs", **eager):
            for _ in tqdm(range(20), desc="batches", leave=False, **eager):
                pass
        with Progress(console=Console(force_terminal=True, width=70), auto_refresh=False) as progress:
            tasks = [progress.add_task(name, total=20) for name in ("first", "second")]
            for step in range(20):
                for task in tasks:
                    progress.update(task, advance=1, refresh=True)
                if step == 10:
                    progress.console.print("[red]halfway")

    shown = [
        "^Warning: mind the rate$",
        "^steps: 100%",
        "^epochs: 100%",
        "^halfway$",
        "^first .*100%",
        "^second ",
    ]
    shown = [re.compile(each) for each in shown]
    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        visit(pages[:1], cluster.dashboard_url, actor)  # this one sees it happen
        expect(log_status(pages[0])).to_have_text("Live · no output")
        actor.run(train)
        assert os.path.getsize(sync.info(actor).log_path) > 1 << 20
        visit(pages[1:], cluster.dashboard_url, actor)
        for page in pages:
            expect(lines(page)).to_have_text(shown)
            expect(log_status(page)).to_have_text("Live · 6 lines")
            assert not re.search(r"\x1b|\[[\d;?]*[mAKlh]", page.locator(".lines").text_content())
            check_fits(page, "bars")
        for piece, last in [("abc\b\bX\x1b[3", "aXc"), ("1m\rY\x1b[", "YXc"), ("K!", "Y!")]:
            actor.run(os.write, 1, piece.encode())
            expect(lines(page).last).to_have_text(last)


def test_the_viewer_says_that_it_shows_a_part_and_search_covers_all_that_is_kept(pages):
    def write():
        print("an early needle")
        print("x" * 3_000_000 + " a buried NEEDLE " + "x" * 5000)
        print("\n".join(f"step {number}" for number in range(200_000)))

    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        actor.run(write)
        visit(pages, cluster.dashboard_url, actor)
        for page in pages:
            expect(log_status(page)).to_contain_text("only a part is shown, 5,000 lines")
            expect(lines(page).last).to_have_text("step 199999")
            search(page, "needle")
            expect(page.locator(".lines mark")).to_have_text(["needle", "NEEDLE"])
            expect(log_status(page)).to_have_text("Live · 2 matching lines in all that is kept")
        actor.run(print, "hay\na late needle")
        for page in pages:
            expect(lines(page).last).to_have_text("a late needle")
            search(page, "step 1")
            expect(log_status(page)).to_contain_text("the last 5,000 of 111,111 matching lines")
            search(page, "")
            expect(lines(page).last).to_have_text("a late needle")
            expect(log_status(page)).to_contain_text("only a part is shown")


def test_a_flood_and_an_enormous_line_leave_the_log_viewer_at_the_end(page):
    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        visit([page], cluster.dashboard_url, actor)
        expect(log_status(page)).to_contain_text("Live")
        actor.run(lambda: print("line\n" * 2_000_000 + "x" * 10_000_000, "\nthe end"))
        expect(lines(page).last).to_have_text("the end")
        actor.run(print, "more\n" * 6000 + "the last")
        expect(lines(page).last).to_have_text("the last")
        expect(lines(page).last).to_be_in_viewport()
        assert lines(page).count() == 5000


def test_typing_in_a_live_logs_search_redraws_nothing_until_there_is_a_result(pages):
    def chatter():
        def print_forever():
            for number in range(5000, sys.maxsize):
                print("step", number)
                time.sleep(0.02)

        print("\n".join(f"step {number}" for number in range(5000)))
        threading.Thread(target=print_forever, daemon=True).start()

    count_changes = """(box) => {
      const observer = new MutationObserver(() => {});
      observer.observe(document.querySelector(".lines"), { subtree: true, childList: true });
      for (const key of "step 12") (box.value += key), box.dispatchEvent(new Event("input"));
      return observer.takeRecords().length;
    }"""
    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        actor.run(chatter)
        for page in pages:
            visit([page], cluster.dashboard_url, actor)
            expect(lines(page)).to_have_count(5000)
            kept, last = lines(page).nth(4000).element_handle(), lines(page).last.text_content()
            expect(lines(page).last).not_to_have_text(last)
            assert kept.evaluate("(line) => line.isConnected")
            assert page.get_by_label("Search the log").evaluate(count_changes) == 0
            expect(lines(page).first).to_have_text("step 12")
            page.close()
        sync.kill(actor)


def test_a_bar_after_an_enormous_unfinished_line_gets_a_line_of_its_own(page):
    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        bar = "".join(f"\rstep {number}" for number in range(30_000))
        actor.run(print, "x" * 500_000 + bar + "\n" + "y" * 20_000 + "\r\nthe end")
        visit([page], cluster.dashboard_url, actor)
        expect(lines(page)).to_have_text([re.compile("^xxx"), "step 29999", re.compile("^yyy"), "the end"])


def test_hidden_tabs_leave_the_browsers_connections_to_the_one_in_front(page):
    def set_hidden(tab, is_hidden):  # a headless browser shows all its tabs
        tab.evaluate(
            """(value) => {
              Object.defineProperty(document, "hidden", { value, configurable: true });
              document.dispatchEvent(new Event("visibilitychange"));
            }""",
            is_hidden,
        )

    with sync.LocalCluster(1) as cluster, page.context.browser.new_context() as window:
        actor, tabs = BlockingProbe(), [window.new_page() for _ in range(7)]
        for tab in tabs:
            visit([tab], cluster.dashboard_url, actor)
            expect(log_status(tab)).to_have_text("Live · no output")
            set_hidden(tab, True)
        actor.run(print, "meanwhile")
        set_hidden(tabs[0], False)
        expect(lines(tabs[0])).to_have_text(["meanwhile"])
        expect(fact(tabs[0], "Calls")).to_have_text("1")


def test_an_actor_whose_worker_the_monitor_cannot_reach_is_not_said_to_have_stopped(page, monkeypatch):
    async def refuse(*_):
        raise NotConnectedError("no route to its worker")

    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        with monkeypatch.context() as cut_off:
            cut_off.setattr(Inquirer, "dial_worker", refuse)
            visit([page], cluster.dashboard_url, actor)
            expect(log_status(page)).to_contain_text("Its worker is out of reach")
            expect(lines(page)).to_contain_text(["no route to its worker"])
        actor.run(print, "reached")
        expect(log_status(page)).to_have_text("Live · 1 line")
