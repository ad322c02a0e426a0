"""The messages between a gang's leader and its other members. A checkpoint goes by a *key* that all share."""

from asyncluster._wire.messages import Answer, Message


class Rank(Message):
    """A member's first word."""

    rank: int


class Met(Message):
    """All have come. ``host`` is the leader's address on the network that they share."""

    host: str
    port: int


class RollCall(Message):
    """To the leader, and from it to all. Answered by `Present`, but only once all have."""


class Present(Answer):
    pass


class Freeze(Message):
    """From the leader: start no more of the present caller's calls. Answered by `Reached`."""


class Reached(Answer):
    number: int


class Turn(Message):
    """From the leader: run the present calls through this number, perhaps save, and go on with ``caller``."""

    through: int
    caller: str
    saves: bool


class Finished(Message):
    """To the leader, and from it to all: that member runs no more than these calls to the gang."""

    rank: int
    count: int
    has_failed: bool  # in the last of them


class Resumption(Message):
    """From the leader: the checkpoint to begin with, and that member's saved replies."""

    sha1: str | None
    is_from_other_run: bool = False
    must_save: bool = False
    replies: bytes = b""


class Copies(Message):
    """To the leader: the member has copies for these, oldest first; and makes no more, if sealed."""

    keys: tuple[str, ...]
    is_sealed: bool


class SavePart(Message):
    """Answered by `Part`."""

    key: str


class Part(Answer):
    """The store's record of the member's state, and its saved replies. Empty if that copy has gone."""

    record: tuple[str, str, str, int, bytes] | None = None
    replies: bytes = b""
    error: str = ""
    may_pass: bool = False
    is_master_away: bool = False


class Concluded(Message):
    """From the leader: this checkpoint, which stands for the earlier ones too, has been saved or has failed.

    With ``may_pass`` it is tried again, and only those who cannot wait are told.
    """

    key: str
    sha1: str | None
    error: str = ""
    may_pass: bool = False
