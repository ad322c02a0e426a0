"""The parts of a worker: its processes, and what it knows about its machine."""
