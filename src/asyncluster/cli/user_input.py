"""Lines from a terminal, or from a pipe whose end can be seen without waiting for a line."""

import contextlib
import importlib
import os
import select
import sys

import click

_READ_BYTES = 1 << 16


class Input:
    def __init__(self) -> None:
        self._is_terminal = sys.stdin.isatty()
        self._unread = b""
        if self._is_terminal:
            with contextlib.suppress(ImportError):
                importlib.import_module("readline")  # which gives `input` a history

    def read(self, prompt: str) -> str:
        """As `input`."""
        if self._is_terminal:
            return input(prompt)
        click.echo(prompt, nl=False)
        while b"\n" not in self._unread and self._read_more():
            pass
        if not self._unread:
            raise EOFError
        line, _, self._unread = self._unread.partition(b"\n")
        return line.decode(errors="replace")

    def has_ended(self) -> bool:
        if self._is_terminal or self._unread or not select.select([sys.stdin], [], [], 0)[0]:
            return False
        return not self._read_more()

    def _read_more(self) -> bool:
        self._unread += (more := os.read(sys.stdin.fileno(), _READ_BYTES))
        return bool(more)
