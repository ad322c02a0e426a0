"""The calling side of an actor, from the handle down to the socket."""
