"""Sending actors' output to their creators. A flood is thinned here, and the log keeps all of it."""

import time
from dataclasses import dataclass, field

from asyncluster._wire.observing import Output
from asyncluster._wire.peer import Peer
from asyncluster._worker.logs import Log

BURST_BYTES = 128 << 10  # shown in full after a quiet spell, for each actor
BYTES_PER_SECOND = 4 << 10
MAX_UNSENT_BYTES = 1 << 20  # while a creator leaves more than this unread, output waits in the log
PATIENCE_SECONDS = 5.0  # for the end of a line, which a progress bar is slow to write
_FLOOD_SECONDS = 1.0  # between two samples of a flood
_LAST_WORDS_BYTES = 4096


@dataclass
class Echo:
    """One actor's output on its way to ``peer``."""

    peer: Peer
    job_id: str
    label: str
    log: Log
    _allowance: float = BURST_BYTES
    _last_sent: float = field(default_factory=time.monotonic)
    _unfinished_since: float | None = None

    def send_news(self, *, everything: bool = False) -> None:
        """Send what the log has gained. Unless ``everything``, an unfinished line may wait."""
        log, now = self.log, time.monotonic()
        if log.echoed >= log.end or (self.is_congested() and not everything):
            return
        allowance = min(BURST_BYTES, self._allowance + (now - self._last_sent) * BYTES_PER_SECOND)
        room = int(max(allowance, _LAST_WORDS_BYTES if everything else 0))
        offset = max(log.echoed, log.start, log.end - room)
        if offset > log.echoed and now - self._last_sent < _FLOOD_SECONDS and not everything:
            return
        data = b""
        while offset + len(data) < log.end and (more := log.peek(offset + len(data), room - len(data))):
            data += more
        if offset > log.echoed and (cut := data.find(b"\n", 0, -1) + 1):
            offset, data = offset + cut, data[cut:]
        overdue = now - (self._unfinished_since or now) >= PATIENCE_SECONDS
        whole = data if everything or overdue else data[: data.rfind(b"\n") + 1]
        if not whole:
            self._unfinished_since = self._unfinished_since or now
            return
        lines = _as_shown(whole)
        if skipped := offset - log.echoed:
            lines.insert(0, f"[{skipped:,} bytes not shown; see `asyncluster logs {self.job_id[:8]}`]")
        self.peer.send(Output("".join(f"({self.label}) {line}\n" for line in lines)))
        log.echoed, self._unfinished_since = offset + len(whole), None
        self._allowance, self._last_sent = max(0, allowance - len(whole)), now

    def is_congested(self) -> bool:
        return self.peer.connection.unsent > MAX_UNSENT_BYTES


def _as_shown(data: bytes) -> list[str]:
    """Return the lines as a terminal would leave them: a carriage return would wipe out the label."""
    text = data.decode("utf-8", "replace").removesuffix("\n")
    return [line.rstrip("\r").rpartition("\r")[2] for line in text.split("\n")]
