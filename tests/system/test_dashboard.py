"""The dashboard in headless Chromium, and the metrics under promtool."""

import concurrent.futures
import contextlib
import os
import re
import shutil
import signal
import sys

import pytest
import requests
from actors import BlockingProbe, FutureProbe
from playwright.sync_api import expect, sync_playwright
from support import ASYNCLUSTER, eventually, read_until, run, started

from asyncluster import sync

MARKUP = "<img src=x onerror=alert(1)>"

expect.set_options(timeout=20_000)


@pytest.fixture
def page(monkeypatch):
    """A page that must end with no script error, no dialog, and nothing fetched from elsewhere."""
    monkeypatch.setenv("ASYNCLUSTER_ECHO", "0")
    chromium = shutil.which("chromium")
    assert chromium, "install chromium"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page, trouble = browser.new_page(viewport={"width": 1440, "height": 900}), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: trouble.append(dialog))
        page.on("request", lambda each: each.url.startswith("http://127.0.0.1:") or trouble.append(each.url))
        yield page
        assert not trouble


def rows(page):
    return page.locator("#actors tr[id]")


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
        lines = page.locator(".lines div:visible")
        actor.say(f"{MARKUP}\n\x1b[31mred\x1b[0m\n 10%\r")
        expect(lines).to_have_text([MARKUP, "red", " 10%"])
        actor.say("100%\n")
        expect(lines).to_have_text([MARKUP, "red", "100%"])
        page.get_by_label("Search the log").fill("ALERT(")
        expect(lines).to_have_text([MARKUP])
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
        expect(lines).to_have_text([MARKUP, "red", "100%"])
        assert page.locator("img").count() == 1


def test_a_restart_and_a_move_are_shown_with_their_causes(page, tmp_path):
    with sync.Master(0, monitor_port=0, store=tmp_path) as master, sync.connect(master.address):
        lines = page.locator(".lines div:visible")
        with sync.Worker(master.address, 1):
            actor = BlockingProbe.options(max_restarts=-1)()
            actor.run(print, "first life")
            page.goto(f"{master._service.dashboard_url}#{sync.info(actor).job_id}")
            expect(lines).to_have_text(["first life"])
            os.kill(sync.info(actor).pid, signal.SIGKILL)
            expect(rows(page)).to_contain_text("alive ↻1")
            expect(page.locator("#cause")).to_contain_text(
                "Before its last restart, it was killed by SIGKILL"
            )
            actor.run(print, MARKUP)
            expect(lines).to_have_text(["first life", MARKUP])
        expect(rows(page)).to_contain_text("restarting ↻2")
        expect(rows(page)).to_contain_text("was moved off its worker")
        expect(page.locator("#cause")).to_contain_text(MARKUP)
        expect(page.locator("#log")).to_contain_text("It has not started again")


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


def test_a_flood_and_an_enormous_line_leave_the_log_viewer_at_the_end(page):
    with sync.LocalCluster(1) as cluster:
        actor = BlockingProbe()
        page.goto(f"{cluster._service.dashboard_url}#{sync.info(actor).job_id}")
        expect(page.locator("#log")).to_contain_text("Live")
        actor.run(lambda: print("line\n" * 2_000_000 + "x" * 10_000_000, "\nthe end"))
        expect(page.locator(".lines div").last).to_have_text("the end")
        actor.run(print, "more\n" * 6000 + "the last")
        expect(page.locator(".lines div").last).to_have_text("the last")
        expect(page.locator(".lines div").last).to_be_in_viewport()
        assert page.locator(".lines div").count() == 5000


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

        actors += [FutureProbe.options(name=f"late-{n}")() for n in range(2500)]  # more than are listed
        page.get_by_label("Filter actors").fill("late-2499")
        expect(rows(page).locator(".name")).to_have_text(["late-2499"])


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
