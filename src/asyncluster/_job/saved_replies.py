"""The replies that callers may not have yet, so that a call which is sent again does not run again.

It is saved with each checkpoint. So after a restart it holds exactly those unanswered calls whose
effects are in the restored state.
"""

import time
from collections.abc import Iterable
from dataclasses import dataclass, field

FORGET_SECONDS = 3600.0  # after a caller has gone without a word; none waits that long to send again


@dataclass
class CallerReplies:
    """One caller's replies, as whole frames by call id."""

    caller_id: str
    replies: dict[int, bytes] = field(default_factory=dict)
    gone_since: float | None = None

    def acknowledge(self, lowest_pending: int, ended: Iterable[int]) -> None:
        for call_id in ended:
            self.replies.pop(call_id, None)
        while self.replies and (oldest := next(iter(self.replies))) < lowest_pending:
            del self.replies[oldest]


class SavedReplies:
    def __init__(self) -> None:
        self._books: dict[str, CallerReplies] = {}

    def open(self, caller_id: str) -> CallerReplies:
        book = self._books.setdefault(caller_id, CallerReplies(caller_id))
        book.gone_since = None
        return book

    def close(self, book: CallerReplies) -> None:
        now = book.gone_since = time.monotonic()
        for each in list(self._books.values()):
            if each.gone_since is not None and now - each.gone_since > FORGET_SECONDS:
                del self._books[each.caller_id]

    def dump(self) -> list[tuple[str, list[tuple[int, bytes]]]]:
        return [
            (caller_id, list(book.replies.items())) for caller_id, book in self._books.items() if book.replies
        ]

    def load(self, dumped: Iterable[tuple[str, Iterable[tuple[int, bytes]]]]) -> None:
        for caller_id, replies in dumped:
            book = self._books.setdefault(caller_id, CallerReplies(caller_id, gone_since=time.monotonic()))
            book.replies.update(replies)
