"""The dashboard in headless Chromium, and the metrics under promtool."""

import concurrent.futures
import contextlib
import itertools
import os
import re
import signal
import sys

import pytest
import requests
from actors import BlockingProbe, FutureProbe, Gate
from browsing import (
    MARKUP,
    check_fits,
    check_is_in_full_view,
    check_is_whole_in_its_row,
    fact,
    lines,
    log_status,
    rows,
    visit,
)
from durable import Processes
from playwright.sync_api import expect
from support import ASYNCLUSTER, eventually, free_port, is_running, read_until, run, started, write

from asyncluster import sync

pytestmark = pytest.mark.timeout(300)  # most of them go through three pages


def names(page):
    return rows(page).locator(".name")


def test_an_actor_appears_is_followed_and_is_killed_and_markup_stays_text(page, monkeypatch):
    class Talker:
        def say(self, text):
            sys.stdout.write(text)

    Talker.__name__ = Talker.__qualname__ = MARKUP
    monkeypatch.setattr("socket.gethostname", lambda: MARKUP)
    with sync.LocalCluster(2) as cluster:
        page.goto(cluster._service.dashboard_url)
        expect(page.locator("#actors")).to_contain_text("No actors yet")
        assert "token" not in page.url
        actor = sync.remote_class(Talker)()
        expect(rows(page).locator(".name")).to_have_text([MARKUP])
        rows(page).click()
        actor.say(f"{MARKUP}\n\x1b[31mred\x1b[0m\n 10%\r")
        expect(lines(page)).to_have_text([MARKUP, "red", " 10%"])
        actor.say("100%\n")
        expect(lines(page)).to_have_text([MARKUP, "red", "100%"])
        page.get_by_label("Search the log").fill("ALERT(")
        expect(lines(page)).to_have_text([MARKUP])
        expect(page.locator(".lines mark")).to_have_text(["alert("])

        os.kill(sync.info(actor).pid, signal.SIGKILL)
        expect(rows(page)).to_contain_text("was killed by SIGKILL")
        expect(page.locator("#cause")).to_contain_text("was killed by SIGKILL")
        expect(page.locator("#log")).to_contain_text("The log has ended")
        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        assert download.value.path().read_text().startswith(MARKUP)
        expect(page.locator("#workers")).to_contain_text(MARKUP)
        assert page.locator("img").count() == 1  # the logo

        page.reload()  # the cookie lets it in, and the address names the actor
        expect(page.locator("#detail-title")).to_have_text(MARKUP)
        page.context.clear_cookies()
        page.goto(f"{cluster._service.monitor_url}/logs?client_id={cluster.client.client_id}")
        expect(lines(page)).to_have_text([MARKUP, "red", "100%"])
        assert page.locator("img").count() == 1


def test_the_panel_tells_what_an_actor_runs_why_one_waits_and_how_each_method_fares(pages, tmp_path):
    class Learner:
        def step(self, size):
            if not size:
                raise ValueError(f"\x1b[31m{MARKUP}\x1b[0m is empty")

        def wait_for_the_next_batch_of_experience_from_all_the_actors(self, gate):
            gate.mark_reached()
            eventually(gate.is_open, seconds=300)

    with sync.LocalCluster(1) as cluster:
        learner, gate = sync.remote_class(Learner, wait=False).options(max_restarts=1)(), Gate(tmp_path)
        assert [bool(learner.step(size).exception()) for size in (1, 0, 1)] == [False, True, False]
        held = learner.wait_for_the_next_batch_of_experience_from_all_the_actors(gate)
        queued, waiting = [learner.step(1) for _ in range(3)], FutureProbe()
        visit(pages, cluster.dashboard_url)
        for page in pages:
            age = rows(page).filter(has_text="wait_for_the_next").locator(".time")
            rows(page).filter(has_text="Probe").click()
            expect(fact(page, "Waits")).to_contain_text("it needs 1 CPU, held by 1 x ")
            rows(page).filter(has_text="wait_for_the_next").click()
            expect(fact(page, "Now")).to_have_text(
                re.compile(r"^wait_for_the_next\w+?(\d+ min )?[\d.]+ m?s$")
            )
            expect(fact(page, "Queue")).to_have_text("3 calls")
            figures = page.locator("#methods tr", has_text="step").locator("td")
            expect(figures).to_have_text(["step", "3", "1", *[re.compile(r"^[\d.]+ [µm]?s$")] * 2])
            trace = re.compile(rf"Traceback.*in step.*ValueError: {re.escape(MARKUP)} is empty", re.S)
            expect(page.locator("#exception pre")).to_have_text(trace)
            check_is_in_full_view(fact(page, "Now").locator(".time"))
            check_is_whole_in_its_row(age)
            assert figures.nth(3).evaluate("(cell) => cell.scrollWidth <= cell.clientWidth")
            check_fits(page, "panel")
        for width in range(320, 1500, 97):
            page.set_viewport_size({"width": width, "height": 900})
            check_is_whole_in_its_row(age)
        with started(
            [*ASYNCLUSTER, "status", "--watch", "--address", cluster.address], env={"COLUMNS": "200"}
        ) as watcher:
            read_until(watcher, r"wait_for_the_next\w+\.\.\. [\d.]+ s")
        gate.open()
        assert [call.result() for call in (held, *queued)] == [None] * 4
        expect(figures.nth(1)).to_have_text("6")
        os.kill(sync.info(learner).pid, signal.SIGKILL)
        expect(page.locator("#exception summary")).to_contain_text("in life 1")
        expect(figures).to_have_count(0)
        assert sync.info(waiting).state == "pending"


def test_runs_are_shown_by_name_and_a_failed_one_with_its_failure(pages, tmp_path):
    sources = {"sweep": "print('done')", MARKUP: "1 / 0", "training": "import time; time.sleep(600)"}
    with sync.LocalCluster(1) as cluster:
        for name, source in sources.items():
            script = write(tmp_path / "main.py", source)
            command = [*ASYNCLUSTER, "submit", "--address", cluster.address, "--name", name]
            run([*command, *["-f"] * (name != "training"), script], cwd=tmp_path, check=name != MARKUP)
        visit(pages, cluster.dashboard_url)
        for page in pages:
            runs = rows(page, "runs")
            expect(runs.locator(".name")).to_have_text([MARKUP, "training", "sweep"])
            expect(runs.locator(".state")).to_have_text(["failed", "alive", "finished"])
            expect(runs).to_contain_text(
                ["ZeroDivisionError: division by zero (exited with code 1", "main.py"]
            )
            runs.first.click()
            expect(page.locator("#cause")).to_have_text(re.compile("code 1.*ZeroDivisionError", re.S))
            expect(fact(page, "Exit")).to_have_text("code 1")
            expect(lines(page).last).to_have_text("ZeroDivisionError: division by zero")
            check_fits(page, "runs")


def test_nothing_false_stays_when_a_worker_leaves_or_the_master_is_replaced(pages, tmp_path):
    with Processes(tmp_path, "--monitor-port", free_port()) as cluster:
        cluster.start_master()
        worker = cluster.start_worker()
        with sync.connect(cluster.address) as client:
            actor = BlockingProbe()
            actor.run(print, "last words")
            assert [actor.add_one(n) for n in range(6)][-1] == 6
            visit(pages, client.dashboard_url, actor)
            for page in pages:
                expect(page.locator("#tile-calls b")).to_have_text("7")
                expect(page.locator("#detail-state")).to_have_text("alive")
                expect(lines(page)).to_have_text(["last words"])
            worker.terminate()
            for page in pages:
                expect(page.locator("#tile-workers b")).to_have_text("0")
                expect(page.locator("#tile-calls b")).to_have_text("7")
                expect(page.locator("#legend")).to_contain_text("(left)")
                expect(page.locator("#chart-rate .line")).to_have_count(1)
                expect(page.locator("#no-methods")).to_contain_text("has left the cluster")

            worker = cluster.start_worker()
            actor = BlockingProbe()
            actor.run(print, "under the first master")
            visit(pages, client.dashboard_url, actor)
            for page in pages:
                expect(page.locator("#detail-state")).to_have_text("alive")
                expect(log_status(page)).to_have_text("Live · 1 line")
            pid = sync.info(actor).pid
            cluster.kill_master()
            for page in pages:
                expect(page.locator("#detail-state")).to_have_text("unknown")
            worker.kill()
            eventually(lambda: not is_running(pid))
            cluster.start_master()
            for page in pages:
                expect(page.locator("#connection")).to_have_text("live")
                expect(page.locator("#detail-state")).to_have_text(re.compile("unknown|pending|failed"))
                expect(log_status(page)).not_to_contain_text("Live")
                expect(fact(page, "Memory")).to_have_count(0)
        cluster.kill_master()
        cluster.start_master()  # which nobody tells of that actor
        for page in pages:
            expect(page.locator("#cause")).to_contain_text("The master does not know this actor")
            expect(page.locator("#detail-state")).to_have_text("unknown")


def test_filters_are_exact_and_cover_causes_and_unlisted_actors_and_failures_stay(pages):
    with sync.Master(0, monitor_port=0) as master, sync.connect(master.address):
        master._service._scheduler._worker_numbers = itertools.count(1, 9)
        with (
            sync.Worker(master.address, 1, resources={"a": 9}),
            sync.Worker(master.address, 1, resources={"b": 9}),
        ):
            one = BlockingProbe.options(name="one", n_cpu=0, resources={"a": 1})()
            ten = BlockingProbe.options(name="ten", n_cpu=0, resources={"b": 1}, max_restarts=1)()
            broken = FutureProbe.options(name="broken", n_cpu=0, resources={"b": 1})()
            assert broken.run(os._exit, 3).exception()
            os.kill(ten.pid(), signal.SIGKILL)
            eventually(lambda: sync.info(ten).restarts)
            first, tenth = sync.info(one).worker, sync.info(broken).worker
            assert tenth == f"{first}0"
            unplaced = FutureProbe.options(n_cpu=2)
            for _ in range(1100):
                unplaced()  # and dropped, which is an ordinary end
            actors = [unplaced.options(name=f"env-{n}")() for n in range(3100)]
            visit(pages, master._service.dashboard_url)
            for page in pages:
                expect(page.locator("#tile-failed")).to_contain_text("1of 1,101 ended")
                expect(page.locator("#unlisted")).to_contain_text("more are found by filtering")
                expect(names(page).first).to_have_text("broken")
                rows(page, "workers").first.click()
                expect(page.get_by_label("Filter actors")).to_have_value(first)
                expect(names(page)).to_have_text(["one"])
                for words, found in [("sigkill", "ten"), ("ENV-3099", "env-3099"), ("code 3", "broken")]:
                    page.get_by_label("Filter actors").fill(words)
                    expect(names(page)).to_have_text([found])
                page.get_by_label("Filter actors").fill(tenth)
                page.locator("#states [data-state=alive]").click()
                expect(names(page)).to_have_text(["ten"])
                page.close()
            del actors


def test_back_returns_the_chosen_row_stays_in_view_and_a_click_on_a_changing_cell_counts(pages):
    with sync.Master(0, monitor_port=0) as master, sync.connect(master.address):
        actors = [FutureProbe.options(name=f"env-{n}")() for n in range(60)]
        visit(pages, master._service.dashboard_url)
        for page in pages:
            title, chosen = page.locator("#detail-title"), page.locator("#actors [aria-selected=true]")
            changing = rows(page).nth(0).locator(".time")
            changing.hover()
            page.mouse.down()
            waited = page.locator("#waiting .faint")
            expect(waited).not_to_have_text(waited.text_content())
            changing.hover()  # the text above may have wrapped anew, and moved it
            page.mouse.up()
            expect(title).to_have_text("env-0")
            for key, number in [
                *zip(["ArrowDown"] * 3, (1, 2, 3), strict=True),
                ("PageDown", 13),
                ("End", 59),
                ("ArrowUp", 58),
                ("PageUp", 48),
                ("Home", 0),
            ]:
                page.keyboard.press(key)
                expect(chosen.locator(".name")).to_have_text(f"env-{number}")
                check_is_in_full_view(chosen)
            page.keyboard.press("Escape")
            expect(page.locator("#detail")).to_be_hidden()
            for go, number in [
                (page.go_back, 0),
                (page.go_back, 48),
                (page.go_back, 58),
                (page.go_forward, 48),
            ]:
                go()
                expect(title).to_have_text(f"env-{number}")
                expect(fact(page, "Job")).to_have_text(sync.info(actors[number]).job_id)


def test_a_wrong_token_says_so_a_pasted_link_works_and_errors_are_pages(pages):
    with sync.LocalCluster(1) as cluster:
        actor, monitor = BlockingProbe.options(name="linked")(), cluster._service.monitor_url
        info = sync.info(actor)
        errors = [
            (f"{monitor}/logs", 400, "Give client_id"),
            (f"{monitor}/cluster?token=x", 401, "The token is wrong"),
            (f"{monitor}/elsewhere", 404, "There is no page"),
            (f"{monitor}/ui/download-log?job_id={'0' * 32}", 400, "does not know this actor"),
            (f"{info.log_url}&lines=many", 400, "Lines must be a whole number"),
        ]
        link, token = cluster.dashboard_url, cluster.dashboard_url.rpartition("=")[2]
        ways = [
            ("", f" Dashboard: {link}#{info.job_id}"),
            (f"#{info.job_id}", link),
            (f"#{info.job_id}", token),
        ]
        for page, (fragment, pasted) in zip(pages, ways, strict=True):
            for url, status, words in errors:
                assert page.goto(url).status == status
                expect(page.get_by_role("alert")).to_contain_text(words)
                check_fits(page, "error")
            page.goto(f"{monitor}/{fragment}")
            expect(page.get_by_role("alert")).to_be_hidden()
            page.get_by_label("View token").fill("guess")
            page.keyboard.press("Enter")
            expect(page.get_by_role("alert")).to_contain_text("That token is wrong")
            page.wait_for_load_state()
            check_fits(page, "locked")
            page.get_by_label("View token").fill(pasted)
            page.keyboard.press("Enter")
            expect(page.locator("#detail-title")).to_have_text("linked")
            page.get_by_role("button", name="Close").click()
            check_fits(page, "dashboard")


def test_a_gang_is_one_row_that_says_why_it_waits(page):
    with sync.LocalCluster(cpu_num=3) as cluster:
        members = sync.gang(BlockingProbe.options(name=MARKUP), 2)
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(sync.reserve, [{}] * 2)
            page.goto(cluster.dashboard_url)
            gangs = page.locator("#gangs tr[id]")
            expect(gangs.filter(has_text="alive")).to_contain_text(MARKUP)
            expect(page.locator("#waiting")).to_contain_text("it needs 2 x (1 CPU), held by 2 x")
            expect(rows(page)).to_have_count(2)
            sync.stop(members)
            expect(gangs).to_contain_text(["Slot"])
            waiting.result().release()
        expect(page.locator("#gangs")).to_be_hidden()


def test_a_thousand_actors_are_sorted_filtered_and_opened_by_keyboard(page):
    with sync.Master(0, monitor_port=0) as master, sync.connect(master.address):
        actors = [FutureProbe.options(name=f"env-{n}")() for n in range(1000)]
        page.goto(master._service.dashboard_url)
        expect(page.locator("#waiting")).to_contain_text("1,000 × Probe")  # noqa: RUF001
        expect(page.locator("#waiting")).to_contain_text("no worker has joined")
        assert rows(page).count() < 50
        page.get_by_role("button", name="Actor", exact=True).press("Enter")
        page.keyboard.press("Enter")
        expect(rows(page).first).to_contain_text("env-999")
        for key in ("/", "ArrowDown", "End", "Enter"):
            page.keyboard.press(key)
        expect(page.locator("#detail-title")).to_have_text("env-0")
        expect(rows(page).last).to_contain_text("env-0")
        page.keyboard.press("ArrowUp")
        expect(page.locator("#facts")).to_contain_text(sync.info(actors[1]).job_id)
        page.keyboard.press("Escape")
        expect(page.locator("#detail")).to_be_hidden()
        page.keyboard.press("/")
        page.keyboard.type("ENV-123")
        expect(rows(page).locator(".name")).to_have_text(["env-123"])


def test_the_page_says_when_the_master_is_lost_and_recovers_and_remembers_its_theme(page):
    with contextlib.ExitStack() as cluster:
        address = cluster.enter_context(sync.Master(0)).address
        with started([*ASYNCLUSTER, "monitor", "--address", address, "--port", 0]) as monitor:
            url, token = read_until(monitor, r"Dashboard: (\S+)\?token=(\w+)").groups()
            assert page.goto(url).status == 401
            page.get_by_label("View token").fill(token)
            page.keyboard.press("Enter")
            page.get_by_role("button", name="Dark").click()
            page.reload()
            expect(page.locator("html")).to_have_attribute("data-theme", "dark")
            expect(page.locator("#connection")).to_have_text("live")
            cluster.close()
            expect(page.get_by_role("alert")).to_contain_text(f"master at {address}")
            with sync.Master(int(address.split(":")[1])):
                expect(page.locator("#connection")).to_have_text("live")
        expect(page.get_by_role("alert")).to_contain_text("The monitor cannot be reached")


def test_promtool_accepts_the_metrics():
    with sync.LocalCluster(2) as cluster:
        odd, waiting = BlockingProbe.options(name='a "name"\n\\ \udc80')(), FutureProbe.options(n_cpu=2)()
        odd.add_one(1)
        url = cluster._service.dashboard_url.replace("/?", "/metrics?")
        counted = r"asyncluster_actor_calls_total{.*} 1.0"
        text = eventually(lambda: re.search(counted, requests.get(url).text)).string
        assert sync.info(waiting).job_id[:12] in text
        done = run(["promtool", "check", "metrics"], input=text)
        assert done.stdout + done.stderr == ""
