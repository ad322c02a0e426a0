"""What the master remembers of an actor's incarnations, so that its log can be put together."""

from msgspec.structs import replace

from asyncluster._wire.messages import MAX_LIVES, Life

DETAILED_LIVES = 8  # the latest, which keep their last lines and the whole of their causes

Lives = tuple[Life, ...]


def merged(known: Lives, *others: Life) -> Lives:
    """Add the lives that are not known yet, within the limits."""
    lives = sorted({life.epoch: life for life in (*others, *known)}.values(), key=lambda life: life.epoch)
    if len(lives) > MAX_LIVES:
        lives = [replace(lives[-MAX_LIVES], has_earlier=True), *lives[1 - MAX_LIVES :]]
    brief = [
        replace(life, cause=life.cause.partition("\n")[0], last_lines=b"", log_size=0)
        for life in lives[:-DETAILED_LIVES]
    ]
    return (*brief, *lives[-DETAILED_LIVES:])


def amended(known: Lives, epoch: int, **changes: object) -> Lives:
    return tuple(replace(life, **changes) if life.epoch == epoch else life for life in known)
