"""What runs in a job process, and the fork server that makes them. Started by module name."""
