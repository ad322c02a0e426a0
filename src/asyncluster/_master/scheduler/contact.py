"""Whether a silence is the workers', or the master's own.

A master that hears nothing from a worker cannot tell which of the two is cut off. So it looks for a
*witness*: another worker that it still hears, or a client that answers a ping. Without one it is *in
doubt*, and gives up on nobody.
"""

import math
from collections.abc import Collection

from asyncluster._master.scheduler.records import ClientRecord, WorkerRecord

QUIET_SECONDS = 2.0  # after which a witness is sought; a worker beats every second
SILENT_SECONDS = 3.0  # after which one is needed
DOUBT_SECONDS = 5.0  # for which doubt outlasts its reason: when a network mends, not all are heard at once
PING_SECONDS = 1.0


class Contact:
    def __init__(self) -> None:
        self.last_doubt = -math.inf
        self._last_ping = -math.inf

    def is_in_doubt(self, now: float) -> bool:
        return now - self.last_doubt < DOUBT_SECONDS

    def review(
        self, workers: Collection[WorkerRecord], clients: Collection[ClientRecord], now: float
    ) -> Collection[ClientRecord]:
        """Return the clients to ping. ``workers`` includes those that are lost, and may yet come back."""
        quiet = [worker for worker in workers if now - worker.last_heard >= QUIET_SECONDS]
        if not quiet:
            return ()
        needs_network = not all(worker.hello.is_beside_master for worker in quiet)
        witnesses = (worker for worker in workers if not (needs_network and worker.hello.is_beside_master))
        if any(now - worker.last_heard < QUIET_SECONDS for worker in witnesses):
            return ()
        asked = [client for client in clients if not (needs_network and client.is_job_beside_master)]
        is_silent = any(now - worker.last_heard >= SILENT_SECONDS for worker in quiet)
        if is_silent and not any(now - client.last_heard < SILENT_SECONDS for client in asked):
            self.last_doubt = now
        if now - self._last_ping < PING_SECONDS:
            return ()
        self._last_ping = now
        return asked
