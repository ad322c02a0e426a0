"""``asyncluster demo``: the Mandelbrot set, computed in strips by several actors."""

from __future__ import annotations

import os
import socket
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import asyncluster
from asyncluster.cli import options

if TYPE_CHECKING:
    from numpy.typing import NDArray

_LEFT, _RIGHT, _TOP = -2.1, 0.7, 1.15
_LINES, _COLUMNS = 24, 76  # of the picture
_STRIPS = 4 * _LINES
_STRIP_SHAPE = (16, 20 * _COLUMNS)  # in points
_MAX_STEPS = 1000
_SHADES = " .:-=+*#%@"


class Painter:
    def place(self) -> str:
        return f"pid {os.getpid()} on {socket.gethostname()}"

    def paint(self, strip: int) -> tuple[int, NDArray[Any]]:
        """Return for how many steps each point of a strip stays near the origin."""
        import numpy

        rows, columns = _STRIP_SHAPE
        heights = _TOP - 2 * _TOP * (strip * rows + numpy.arange(rows) + 0.5) / (_STRIPS * rows)
        c = (numpy.linspace(_LEFT, _RIGHT, columns) + 1j * heights[:, None]).ravel()
        steps = numpy.full(c.size, _MAX_STEPS, numpy.uint16)
        z, remaining = numpy.zeros_like(c), numpy.arange(c.size)
        for step in range(_MAX_STEPS):
            z = z * z + c
            near = abs(z) <= 2
            if not near.all():
                steps[remaining[~near]] = step
                z, c, remaining = z[near], c[near], remaining[near]
        return strip, steps.reshape(_STRIP_SHAPE)


@click.command()
@options.address("Use this cluster instead of starting one.")
@click.option(
    "--actors", type=click.IntRange(1, _STRIPS), default=4, show_default=True, help="How many to use."
)
@options.token_file
def demo(address: str | None, actors: int, token_file: Path | None) -> None:
    """Draw the Mandelbrot set with several actors."""
    asyncluster.run(_run(address, actors, options.read_token(token_file)))


async def _run(address: str | None, count: int, token: str | None) -> None:
    from rich.progress import Progress

    async with asyncluster.connect(address, token=token, cpu_num=None if address else count) as client:
        vacant = (await client.status()).vacant_cpus
        if not vacant:
            raise click.ClickException(
                f"the cluster at {client.address} has no vacant CPU; add a worker to it"
            )
        remote_painter = asyncluster.remote_class(Painter, n_cpu=1 if vacant >= count else 0)
        painters = [remote_painter() for _ in range(count)]
        places = {painter: await painter.place() for painter in painters}
        began = time.perf_counter()
        to_do = iter(range(_STRIPS))
        pending = [painter.paint(next(to_do)) for painter in painters]
        strips: dict[int, NDArray[Any]] = {}
        shares: Counter[str] = Counter()
        with Progress() as progress:
            bar = progress.add_task("Painting", total=_STRIPS)
            while pending:  # whoever finishes gets the next strip
                done, pending = await asyncluster.wait(pending)
                for call in done:
                    strip, strips[strip] = call.result()
                    shares[places[call.actor]] += 1
                    progress.advance(bar)
                    if (strip := next(to_do, None)) is not None:
                        pending.append(call.actor.paint(strip))
        _report([strips[strip] for strip in range(_STRIPS)], shares, time.perf_counter() - began)


def _report(strips: list[NDArray[Any]], shares: Counter[str], seconds: float) -> None:
    import numpy

    steps = numpy.concatenate(strips)
    darkness = (numpy.log1p(steps) / numpy.log1p(_MAX_STEPS)) ** 1.5
    cells = darkness.reshape(_LINES, -1, _COLUMNS, steps.shape[1] // _COLUMNS).mean(axis=(1, 3))
    for line in (cells * len(_SHADES)).astype(int).clip(0, len(_SHADES) - 1):
        click.echo("".join(_SHADES[shade] for shade in line).rstrip())
    for place, share in shares.items():
        click.echo(f"{share:3} strips by {place}")
    area = (steps == _MAX_STEPS).mean() * (_RIGHT - _LEFT) * 2 * _TOP
    click.echo(f"{steps.size:,} points in {seconds:.1f} s. The set's area comes to {area:.2f}.")
