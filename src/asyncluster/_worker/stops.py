"""Bringing jobs that have stopped together with debuggers."""

from collections.abc import Callable

from asyncluster._wire import debugging as d
from asyncluster._wire.peer import Peer, Received
from asyncluster._worker.job import Job


class Stops:
    """``hang_up`` closes a peer's connection."""

    def __init__(self, find_job: Callable[[str], Job | None], hang_up: Callable[[Peer], object]) -> None:
        self._find_job, self._hang_up = find_job, hang_up
        self._waiting: dict[Peer, d.Stop] = {}  # oldest first
        self._partners: dict[Peer, Peer] = {}

    def receive(self, received: Received) -> None:
        peer = received.peer
        match message := received.message:
            case d.WatchStops(job_id):
                if job := self._find_job(job_id):
                    job.watch_stops(peer)
            case d.Stop(job_id):
                self._waiting[peer] = message
                if job := self._find_job(job_id):
                    job.tell_creator(message)
            case d.AttachDebugger(job_id):
                stopped = next((each for each, stop in self._waiting.items() if stop.job_id == job_id), None)
                received.answer(d.Attached(stopped is not None))
                if stopped:
                    del self._waiting[stopped]
                    self._partners |= {peer: stopped, stopped: peer}
                    stopped.send(d.Attached(True))
            case d.Talk():
                if partner := self._partners.get(peer):
                    partner.send(message)
            case _:
                raise received.unexpected()

    def forget(self, peer: Peer) -> None:
        self._waiting.pop(peer, None)
        if partner := self._partners.pop(peer, None):
            del self._partners[partner]
            self._hang_up(partner)
