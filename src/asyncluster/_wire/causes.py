"""Why an actor, or one incarnation of it, has ended: a code to act on, and a sentence for people."""

import enum

from asyncluster._wire.message_codec import Message


class Kind(enum.Enum):
    ASKED = enum.auto()  # somebody wanted it to end
    FATAL = enum.auto()  # no restart would mend it
    CRASHED = enum.auto()
    LOST = enum.auto()  # with its worker
    MOVED = enum.auto()  # off a worker that is draining, or by `restart`
    UNSTARTED = enum.auto()  # through no fault of its own


class Code(enum.Enum):
    """Each has its kind, and its sentence, which goes on from the actor's name and takes the details.

    One without a kind adds to an earlier cause, whose first line is ``{0}`` and whose other lines ``{1}``.
    """

    kind: Kind | None
    sentence: str

    def __new__(cls, kind: Kind | None, sentence: str) -> "Code":
        code = object.__new__(cls)
        code._value_, code.kind, code.sentence = len(cls.__members__), kind, sentence
        return code

    STOPPED = Kind.ASKED, "was stopped"
    KILLED = Kind.ASKED, "was killed by kill()"
    DROPPED = Kind.ASKED, "was ended because its creator dropped the handle"
    UNHELD = Kind.ASKED, "was ended because its last handle was dropped"
    STOPPED_ITSELF = Kind.ASKED, "has stopped itself"
    BLOCK_FAILED = Kind.ASKED, "was ended because an exception left its `with` block"
    INTERRUPTED = Kind.ASKED, "was ended because its creation was interrupted"
    WITHDRAWN = Kind.ASKED, "was given up by its creator before it had a worker"
    CREATOR_LEFT = Kind.ASKED, "was ended because its creator disconnected"
    CREATOR_LOST = Kind.ASKED, "was ended because its creator exited or was lost"
    CLUSTER_STOPPED = Kind.ASKED, "was ended because the cluster was stopped"
    GIVEN_UP = Kind.ASKED, "was killed because the call that it was running had been cancelled"
    RELEASED = Kind.ASKED, "was ended because its slot was released"
    KILLED_BY_COMMAND = Kind.ASKED, "was killed by `asyncluster kill`"
    FINISHED = Kind.ASKED, "has finished"
    DESTROYED = Kind.ASKED, "was ended by destroy()"

    CONSTRUCTOR_FAILED = Kind.FATAL, "failed in its constructor:\n{}"
    CREATOR_ABSENT = Kind.FATAL, "was ended because its creator exited or was lost, and did not join again"
    UNREACHABLE = Kind.FATAL, "cannot be reached at {}: {}; {}"
    TOO_LATE = Kind.FATAL, "was created while the cluster or its creator was shutting down"
    UNKNOWN = Kind.FATAL, "is unknown to this cluster: it belongs to another, or ended long ago"
    NAME_TAKEN = (
        Kind.FATAL,
        "cannot have the name {!r}, which is taken; use get_actor, or stop that actor first",
    )
    NO_STORE = Kind.FATAL, "needs a store for checkpoint_every or restore; start the master with --store DIR"
    UNPLACEABLE = Kind.FATAL, "can never be placed: {}"
    UNPLACED = Kind.FATAL, "found no worker within {} s: {}"
    NO_SITE = Kind.FATAL, "cannot run where on= says: {}"
    RUN_FAILED = Kind.FATAL, "{1}"  # the code as a shell has it, and what `processes.describe_exit` says
    XPARL_FAILURE = Kind.FATAL, "{}"

    EXITED = Kind.CRASHED, "{}"  # with what `processes.describe_exit` says
    CALLED_EXIT = Kind.CRASHED, "exited with code {} (sys.exit was called)"
    OVER_MEMORY = (
        Kind.CRASHED,
        "was killed for using {} MiB, past its max_memory of {} MiB; raise the limit or use less",
    )
    HUNG_UP = Kind.CRASHED, "was killed for closing its link to the worker, as os.exec and os.closerange do"
    TIMED_OUT = (
        Kind.CRASHED,
        "was killed because a call ran past its timeout of {} s, and did not end. It stood at:\n{}",
    )
    NOT_SAVED = Kind.CRASHED, "could not save a checkpoint: {}"
    LEFT_BEHIND = Kind.CRASHED, "was killed in a call that rank {} of its gang had left, before that ended"
    CUT_OFF_FROM_GANG = Kind.CRASHED, "lost touch with rank {} of its gang: {}"

    WORKER_LOST = Kind.LOST, "was lost with its worker, {}: {}"
    WORKER_STOPPED = Kind.LOST, "was ended with its worker, {}"
    REPLACED = Kind.LOST, "was killed because the master had given it up, or replaced it"
    MISSING = Kind.LOST, "was lost while the master was away: no worker has reported it since"
    INCOMPLETE = Kind.LOST, "was ended because not all of its gang or reservation had started"

    DRAINED = Kind.MOVED, "was moved off its worker, {}, which is stopping"
    DRAINED_UNSTARTED = Kind.MOVED, "was ended with its worker, {}"
    TERMINATED = Kind.MOVED, "was sent SIGTERM"
    GANG_MOVED = Kind.MOVED, "was moved with its gang"
    RESTARTED = Kind.MOVED, "was replaced by restart()"

    NOT_STARTED = Kind.UNSTARTED, "could not start on worker {}: {}"
    WORKER_UNFIT = Kind.UNSTARTED, "could not start on worker {}, which can start no actors just now: {}"
    STORE_AWAY = Kind.UNSTARTED, "could not use the cluster's store in its constructor: {}"

    WITH_OUTPUT = None, "{0}{1}\nIts last output:\n{2}"
    WITH_GANG = None, "went with its gang, whose rank {2} {0}{1}"
    TOO_SLOW = None, "{0}, and was killed when its time for that was up{1}"
    EXIT_FAILED = None, "{0}, and failed on the way out:\n{2}{1}"
    NO_RESTARTS_LEFT = None, "{0}, and has used up its max_restarts={2}{1}"
    STARTS_FAILED = None, "{0} while restarting, {2} times in a row{1}"
    RESTART_UNPLACED = None, "{0}{1}\nIt was to restart, but found no worker within {2} s: {3}"


class Cause(Message):
    code: Code
    details: tuple[str, ...] = ()
    earlier: "Cause | None" = None

    def __str__(self) -> str:
        if self.earlier is None:
            return self.code.sentence.format(*self.details)
        headline, newline, rest = str(self.earlier).partition("\n")
        return self.code.sentence.format(headline, newline + rest, *self.details)

    def then(self, code: Code, *details: object) -> "Cause":
        return Cause(code, tuple(map(str, details)), self)

    def without_output(self) -> "Cause":
        if self.earlier is None:
            return self
        earlier = self.earlier.without_output()
        return earlier if self.code is Code.WITH_OUTPUT else Cause(self.code, self.details, earlier)

    @property
    def first_code(self) -> Code:
        return self.earlier.first_code if self.earlier else self.code

    @property
    def kind(self) -> Kind | None:
        return self.first_code.kind

    @property
    def exit_code(self) -> int | None:
        """That of a submitted script which has ended by itself."""
        if self.earlier:
            return self.earlier.exit_code
        return (
            int(self.details[0])
            if self.code is Code.RUN_FAILED
            else 0
            if self.code is Code.FINISHED
            else None
        )

    @property
    def is_failure(self) -> bool:
        """Whether the actor has ended without anyone having asked for that."""
        if self.earlier:
            return self.code in (Code.EXIT_FAILED, Code.RESTART_UNPLACED) or self.earlier.is_failure
        return self.kind is not Kind.ASKED and self.code not in (Code.WORKER_STOPPED, Code.DRAINED_UNSTARTED)


def because(code: Code, *details: object) -> Cause:
    return Cause(code, tuple(map(str, details)))
