"""Looking at the monitor's pages in Chromium."""

import os
from pathlib import Path

from support import eventually

from asyncluster import sync

SIZES = [{"width": 360, "height": 740}, {"width": 1280, "height": 800}, {"width": 1920, "height": 1080}]
MARKUP = "<img src=x onerror=alert(1)>"

_IS_UNCOVERED = """(element) => {
  const { left, right, top, bottom } = element.getBoundingClientRect();
  const corners = [[left + 3, top + 3], [right - 3, bottom - 3]];
  return corners.every(([x, y]) => element.contains(document.elementFromPoint(x, y)));
}"""
_TOO_WIDE = """() => [document.documentElement, ...document.querySelectorAll(".scroller, aside")]
  .filter((box) => box.scrollWidth > box.clientWidth).map((box) => box.id || box.tagName)"""


def rows(page, table="actors"):
    return page.locator(f"#{table} tr[id]")


def lines(page):
    return page.locator(".lines div")


def log_status(page):
    return page.locator("#log").get_by_role("status")


def fact(page, name):
    return page.locator(f"#facts dt:text-is('{name}') + dd")


def visit(pages, url, actor=None):
    for page in pages:
        page.goto(f"{url}#{sync.info(actor).job_id}" if actor else url)


def check_is_in_full_view(locator):
    """Neither cut off, nor scrolled away, nor under something else."""
    eventually(lambda: locator.evaluate(_IS_UNCOVERED), otherwise=locator.bounding_box)


def check_is_whole_in_its_row(locator):
    """Only the row is scrolled to, as that cannot bring back what its cell has cut off."""
    script = (
        f"(each) => (each.closest('tr')?.scrollIntoView({{ block: 'nearest' }}), ({_IS_UNCOVERED})(each))"
    )
    eventually(lambda: locator.evaluate(script), otherwise=locator.bounding_box)


def check_fits(page, name):
    """Nothing has to be scrolled sideways. With $SCREENSHOTS, a picture goes into that folder."""
    eventually(lambda: not page.evaluate(_TOO_WIDE), otherwise=lambda: page.evaluate(_TOO_WIDE))
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}-{page.viewport_size['width']}.png"))
