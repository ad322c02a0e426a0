"""The master's decisions, as a state machine with no I/O and no clock."""

from asyncluster._master.scheduler.machine import Disconnected, Event, Scheduler, Tick

__all__ = ["Disconnected", "Event", "Scheduler", "Tick"]
