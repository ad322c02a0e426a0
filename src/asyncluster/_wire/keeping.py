"""The messages about the values behind refs. docs/design.md says who keeps a value, and for how long."""

from typing import Any, NamedTuple

from asyncluster._wire.messages import AboutJob, Answer, Message
from asyncluster._wire.shm.forwarding import Directions

MAX_INLINE_BYTES = 16 << 10  # a value up to this size travels inside its ref, and no worker keeps it
PINNED_SECONDS = 60.0
MAX_LISTED = 20_000  # values in one message


class Place(NamedTuple):
    """A worker. An empty host means the master's."""

    worker_id: str
    host: str
    port: int


class Tag(NamedTuple):
    """What stands for a value: where it was last known to be, or else who is still making it.

    The maker has told the master so in its report with that number.
    """

    value_id: bytes
    place: Place | None = None
    maker: str = ""
    report: int = 0
    is_outcome: bool = False  # as in `Keep`

    @classmethod
    def parse(cls, fields: Any) -> "Tag":
        value_id, place, *rest = fields
        return cls(value_id, place and Place(*place), *rest)


class AboutValues(Message):
    """For the master's ledger."""


# A process and the master


class Holds(AboutValues):
    """What has changed about the values that it holds. With ``wants_answer``, answered by `Noted`.

    The first report to a master lists them all. A report may come in parts, and only the last has a number.
    """

    number: int
    held: tuple[Tag, ...]
    dropped: tuple[bytes, ...]
    wants_answer: bool = False


class Noted(Answer):
    pass


class Pin(AboutValues):
    """It has pickled a ref for a reader unknown, so this value is to be kept for `PINNED_SECONDS`."""

    value_id: bytes


class Passing(AboutValues):
    """It sends refs to this actor, which may not have read them yet when the sender ends."""

    job_id: str


class Made(Message):
    """To those who wait for a value: it is at ``place``, or else ``loss`` says why it never will be."""

    value_id: bytes
    place: Place | None
    is_outcome: bool = False  # as in `Keep`
    loss: str = ""


class Unheld(Message):
    """To the creator of a counted actor: nobody has a handle to it."""

    job_id: str


class CancelMaking(AboutValues):
    """From any holder, through the master, to the maker."""

    value_id: bytes
    maker: str


class KeeperQuery(AboutValues):
    """Which worker is to keep the values of a process on this host? Answered by `KeeperFound`."""

    host: str
    is_beside_master: bool
    excluded: tuple[str, ...]


class KeeperFound(Answer):
    place: Place | None
    is_local: bool = False


class MemberQuery(AboutValues):
    """Answered by `Member`."""

    worker_id: str


class Member(Answer):
    has_gone: bool


# A process or another worker, and a worker


class ToKeeper(Message):
    pass


class Attach(ToKeeper):
    """This client holds values, so a new master has to wait for its report."""

    client_id: str


class Detach(ToKeeper):
    """From a worker that is leaving: find another. And back, after the last value."""


class Keep(ToKeeper):
    """The value's buffers follow. With ``is_outcome`` it is a small result, a failure, or only a tag."""

    value_id: bytes
    outcome: int
    payload: Any
    inner: tuple[Tag, ...]  # the values that it refers to
    is_outcome: bool
    maker: str = ""
    base: bytes = b""  # a value from which it may differ little


class KeepResult(Message):
    value_id: bytes
    refusal: str = ""


class Fetch(ToKeeper):
    """Answered by `Fetched`. With ``may_pull``, a worker that lacks the value gets it from another."""

    tag: Tag
    may_pull: bool
    may_follow: bool = False  # directions to where it lies in shared memory
    has_base: bool = False


class Delta(NamedTuple):
    """A buffer that comes as pieces of these ``sizes``, one for each MiB of the ``base``'s with that number.

    A piece that is shorter than its part is a difference, and any other is the content.
    """

    base: int
    sizes: tuple[int, ...]


class Fetched(Answer):
    """The value's buffers follow; or else ``loss`` says why there is none."""

    value: Keep | None
    loss: str = ""
    may_pass: bool = False
    directions: Directions | None = None  # in place of the buffers; `Followed` is due
    deltas: tuple[Delta | None, ...] = ()  # for each buffer, if any is one


class Followed(ToKeeper):
    offer: bytes


# A worker and the master


class Copy(NamedTuple):
    value_id: bytes
    inner: tuple[bytes, ...]
    is_outcome: bool
    base: bytes = b""


class Kept(AboutValues):
    """The worker has a copy. If it is the first, ``maker`` holds it, whether or not it has said so yet."""

    copy: Copy
    maker: str


class Inventory(AboutValues):
    """On joining, in as many parts as it takes."""

    copies: tuple[Copy, ...]
    attached: tuple[str, ...]


class Mislaid(AboutValues):
    """The worker can no longer read its copy, or had no room for the one that it pulled."""

    value_id: bytes


class Free(Message):
    value_ids: tuple[bytes, ...]


class SourceQuery(AboutValues):
    """From which worker shall it pull the value? Answered by `Source`."""

    tag: Tag
    excluded: tuple[str, ...]


class Source(Answer):
    """With neither, it is to ask again in a moment."""

    place: Place | None
    loss: str = ""
    may_pass: bool = False
    base: bytes = b""  # as in `Keep`


class Evacuate(AboutValues):
    """From a worker that is stopping: have others `Pull` what only it has. Answered by `Remaining`."""


class Remaining(Answer):
    count: int


class Pull(Message):
    tag: Tag


class CatchUp(AboutJob):
    """Through the worker to a job, and back once it holds all that this client, which has gone, had sent."""

    client_id: str
