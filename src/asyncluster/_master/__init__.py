"""The parts of a master: the scheduler, what the dashboard shows, and the cluster's store."""
