"""The exchange in which both ends prove the token, before any frame. No I/O happens here.

::

    caller  ROUTE      magic, protocol version, a digest of the job's id (zeros for the server itself)
    caller  nonce
    server  CHALLENGE  magic, protocol version, verdict, nonce
    caller  proof
    server  RESULT     verdict, proof

With TLS, the caller's first nonce is `WANTS_TLS`. A CHALLENGE lets it go ahead, the two ends set up
TLS, and the exchange from the nonce on takes place inside that. The route stays outside, so that a
worker can hand the socket to a job first.

Every piece has a fixed size, so a stranger can make us hold only a few bytes. The caller proves
itself first, so connecting yields nothing to guess the token against. A proof covers the route,
both nonces and the role, so it cannot be replayed or reflected.

Each side is a generator. It yields what to send and how many bytes it needs next, and is given
exactly those bytes.
"""

import hashlib
import hmac
import secrets
import struct
from collections.abc import Generator

from asyncluster._wire.frames import ProtocolError

PROTOCOL_VERSION = 2
MAGIC = b"ASYNCLUS"
NONCE_BYTES = PROOF_BYTES = 32
ROUTE = struct.Struct("<8sH16s")
CHALLENGE = struct.Struct("<8sHB32s")
RESULT = struct.Struct("<B32s")
ACCEPTED, WRONG_VERSION, NO_SUCH_JOB, WRONG_TOKEN, NEEDS_TLS, HAS_NO_TLS = range(6)
OTHER_PROTOCOL = -1  # no server says this: it is what a caller makes of any other answer
WANTS_TLS = b"TLS, please".ljust(NONCE_BYTES)
STORE_ROUTE = "00" * 15 + "01"  # in place of a job's route, it asks a master for its store

Exchange = Generator[tuple[bytes, int], bytes, bytes]  # returns the caller's nonce, which names it


class Refusal(ProtocolError):
    """The caller is turned away; ``reply`` tells it why."""

    def __init__(self, reason: str, reply: bytes = b"") -> None:
        super().__init__(reason)
        self.reply = reply


class Rejected(ProtocolError):
    """The caller's side of a `Refusal`. ``version`` is the other end's."""

    def __init__(self, verdict: int, version: int = PROTOCOL_VERSION) -> None:
        super().__init__(f"the handshake ended with verdict {verdict}")
        self.verdict, self.version = verdict, version


def route_of(job_id: str) -> str:
    """Return what stands for a job in a route. That is never encrypted, and the id is the key to its log."""
    return hashlib.sha256(job_id.encode()).hexdigest()[:32]


def make_route(route: str | None) -> bytes:
    return ROUTE.pack(MAGIC, PROTOCOL_VERSION, bytes.fromhex(route or ""))


def read_route(data: bytes) -> str | None:
    """Return the route that a caller asks for, or None if it wants the server itself."""
    magic, version, route = ROUTE.unpack(data)
    if magic != MAGIC:
        raise Refusal("the peer does not speak asyncluster's protocol")
    if version != PROTOCOL_VERSION:
        raise Refusal(f"the peer speaks protocol {version}", _challenge(WRONG_VERSION))
    return route.hex() if any(route) else None


def no_such_job() -> Refusal:
    return Refusal("the job is not here", _challenge(NO_SUCH_JOB))


def ask_for_tls(route: str | None) -> Exchange:
    return _read_challenge((yield make_route(route) + WANTS_TLS, CHALLENGE.size))


def insist_on_tls() -> Exchange:
    if (yield b"", NONCE_BYTES) != WANTS_TLS:
        raise Refusal("the peer does not use TLS", _challenge(NEEDS_TLS))
    return (yield _challenge(ACCEPTED), 0)


def _read_challenge(challenge: bytes) -> bytes:
    magic, version, verdict, their_nonce = CHALLENGE.unpack(challenge)
    if magic != MAGIC:
        raise Rejected(OTHER_PROTOCOL)
    if version != PROTOCOL_VERSION:
        raise Rejected(WRONG_VERSION, version)
    if verdict != ACCEPTED:
        raise Rejected(verdict)
    return bytes(their_nonce)


def as_caller(token: str, route: str | None, *, is_routed: bool = False) -> Exchange:
    opening, nonce = make_route(route), secrets.token_bytes(NONCE_BYTES)
    their_nonce = _read_challenge((yield nonce if is_routed else opening + nonce, CHALLENGE.size))
    transcript = opening + nonce + their_nonce
    verdict, proof = RESULT.unpack((yield _proof(token, b"caller", transcript), RESULT.size))
    if verdict != ACCEPTED or not hmac.compare_digest(proof, _proof(token, b"server", transcript)):
        raise Rejected(WRONG_TOKEN)
    return nonce


def as_server(token: str, route: str | None) -> Exchange:
    """The server's side, from after the route: a worker reads that, and then a job takes over."""
    their_nonce = yield b"", NONCE_BYTES
    if their_nonce == WANTS_TLS:
        raise Refusal("the peer uses TLS", _challenge(HAS_NO_TLS))
    nonce = secrets.token_bytes(NONCE_BYTES)
    transcript = make_route(route) + their_nonce + nonce
    proof = yield _challenge(ACCEPTED, nonce), PROOF_BYTES
    if not hmac.compare_digest(proof, _proof(token, b"caller", transcript)):
        raise Refusal("the peer has another token", RESULT.pack(WRONG_TOKEN, b""))
    yield RESULT.pack(ACCEPTED, _proof(token, b"server", transcript)), 0
    return their_nonce


def _challenge(verdict: int, nonce: bytes = b"") -> bytes:
    return CHALLENGE.pack(MAGIC, PROTOCOL_VERSION, verdict, nonce)


def _proof(token: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token.encode("utf-8", "surrogatepass"), role + transcript, "sha256")
