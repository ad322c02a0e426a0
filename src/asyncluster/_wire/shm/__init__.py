"""Large buffers through shared memory. `sender` explains it."""
