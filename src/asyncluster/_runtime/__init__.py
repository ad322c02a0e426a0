"""What every process needs: the lock, the I/O thread, tasks, forks, processes, and checks of arguments."""
