"""Running a command in a real terminal, and typing into it."""

import contextlib
import os

import pexpect
from support import descendants, eventually, is_running


class Terminal:
    def __init__(self, command, **options):
        program, *arguments = map(str, command)
        self.child = pexpect.spawn(program, arguments, encoding="utf-8", timeout=30, **options)
        self.child.delaybeforesend = None

    def until(self, text):
        """Return what is shown up to there."""
        is_missing = self.child.expect_exact([text, pexpect.EOF, pexpect.TIMEOUT])
        shown = self.child.before.replace("\r\n", "\n")
        assert text is pexpect.EOF or not is_missing, f"{text!r} is not in:\n{shown}"
        return shown

    def prompt(self):
        return self.until("(Pdb) ")

    def enter(self, line):
        """Return the answer, up to the next prompt."""
        self.child.sendline(line)
        return self.prompt().partition("\n")[2].strip()

    def finish(self, line=None):
        """Return the rest of the output. The command must succeed."""
        if line is not None:
            self.child.sendline(line)
        rest = self.until(pexpect.EOF)
        assert self.child.wait() == 0, rest
        return rest


@contextlib.contextmanager
def terminal(command, *, env=None, **options):
    opened = Terminal(command, env={**os.environ, "TERM": "dumb", **(env or {})}, **options)
    try:
        yield opened
    finally:
        below = descendants(opened.child.pid) if opened.child.isalive() else []
        opened.child.close(force=True)
        eventually(lambda: not any(map(is_running, below)), otherwise=lambda: below)
