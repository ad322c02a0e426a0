"""The control messages for debuggers and profiles. They go by a worker's own port, and so need the token."""

import signal

from asyncluster._wire.messages import Answer, Message

MAX_PROFILE_SECONDS = 600
SAMPLES_PER_SECOND = 100

# Where no sampler may look into a job, the worker writes the seconds and a random word to the first of these
# files and sends the signal. The job then samples itself while that stays the same, and makes the second.
PROFILE_REQUEST_SUFFIX, PROFILE_SUFFIX = ".sample", ".profile"
PROFILE_SIGNAL = signal.SIGRTMIN + 11 if hasattr(signal, "SIGRTMIN") else signal.SIGPROF


class AboutStop(Message):
    pass


class WatchStops(AboutStop):
    """From an actor's creator: send each `Stop` of that actor."""

    job_id: str


class Stop(AboutStop):
    """A thread of the job waits for a debugger. It says so on a connection that it has made for that.

    The worker tells the creator. One that is a job passes it on through its own worker, as with output.
    """

    job_id: str
    text: str


class AttachDebugger(AboutStop):
    """Answered by `Attached`, which the job is sent too. The worker then joins the two connections."""

    job_id: str


class Attached(Answer):
    is_stopped: bool


class Talk(AboutStop):
    """Between a stopped job and its debugger. Either ends it by hanging up, and the job then goes on."""


class Shown(Talk):
    text: str


class Prompt(Talk):
    """The debugger replies with a line."""

    text: str


class SourceWanted(Talk):
    """The debugger replies with that file's text, or with none."""

    filename: str


class Reply(Talk):
    text: str


class Resumed(Talk):
    """With breakpoints, the connection stays until the next stop. A debugger that hangs up clears them."""

    has_breakpoints: bool


class ProfileQuery(Message):
    """Answered by `Profile`, once the time is over."""

    job_id: str
    seconds: int


class Profile(Answer):
    """Each line of ``stacks`` is ``thread;function (file:line);... samples``, outermost first."""

    stacks: str = ""
    failure: str = ""
    is_from_inside: bool = False
