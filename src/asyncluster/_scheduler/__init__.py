"""The master's decisions, as a state machine with no I/O and no clock."""

from asyncluster._scheduler.machine import HEARTBEAT_TIMEOUT, Disconnected, Event, Scheduler, Tick

__all__ = ["HEARTBEAT_TIMEOUT", "Disconnected", "Event", "Scheduler", "Tick"]
