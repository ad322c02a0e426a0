"""The exchange in which both ends prove the token, before any frame. No I/O happens here.

::

    caller  ROUTE      magic, protocol version, job id (zeros for the server itself)
    caller  nonce
    server  CHALLENGE  magic, protocol version, verdict, nonce
    caller  proof
    server  RESULT     verdict, proof

Every piece has a fixed size, so a stranger can make us hold only a few bytes. The caller proves
itself first, so connecting yields nothing to guess the token against. A proof covers the route,
both nonces and the role, so it cannot be replayed or reflected.

Each side is a generator. It yields what to send and how many bytes it needs next, and is given
exactly those bytes.
"""

import hmac
import secrets
import struct
from collections.abc import Generator

from asyncluster._wire.frames import ProtocolError
from asyncluster.errors import AuthenticationError

PROTOCOL_VERSION = 1
MAGIC = b"ASYNCLUS"
NONCE_BYTES = PROOF_BYTES = 32
ROUTE = struct.Struct("<8sH16s")
CHALLENGE = struct.Struct("<8sHB32s")
RESULT = struct.Struct("<B32s")
ACCEPTED, WRONG_VERSION, NO_SUCH_JOB, WRONG_TOKEN = range(4)
STORE_ROUTE = "00" * 15 + "01"  # in place of a job id, it asks a master for its store

Exchange = Generator[tuple[bytes, int], bytes, bytes]  # returns the caller's nonce, which names it


class Refusal(ProtocolError):
    """The caller is turned away; ``reply`` tells it why."""

    def __init__(self, reason: str, reply: bytes = b"") -> None:
        super().__init__(reason)
        self.reply = reply


def make_route(job_id: str | None) -> bytes:
    return ROUTE.pack(MAGIC, PROTOCOL_VERSION, bytes.fromhex(job_id or ""))


def read_route(route: bytes) -> str | None:
    """Return the job that a caller asks for, or None if it wants the server itself."""
    magic, version, job_id = ROUTE.unpack(route)
    if magic != MAGIC:
        raise Refusal("the peer does not speak asyncluster's protocol")
    if version != PROTOCOL_VERSION:
        raise Refusal(f"the peer speaks protocol {version}", _challenge(WRONG_VERSION))
    return job_id.hex() if any(job_id) else None


def no_such_job() -> Refusal:
    return Refusal("the job is not here", _challenge(NO_SUCH_JOB))


def as_caller(token: str, job_id: str | None) -> Exchange:
    route, nonce = make_route(job_id), secrets.token_bytes(NONCE_BYTES)
    magic, version, verdict, their_nonce = CHALLENGE.unpack((yield route + nonce, CHALLENGE.size))
    if magic != MAGIC:
        raise ProtocolError("what answers there is not asyncluster; check the port")
    if version != PROTOCOL_VERSION:
        raise ProtocolError(
            f"it speaks protocol {version} and this process speaks protocol {PROTOCOL_VERSION}; "
            "install the same asyncluster on both"
        )
    if verdict != ACCEPTED:
        raise ProtocolError(
            "it has none; start the master with --store DIR"
            if job_id == STORE_ROUTE
            else "the actor is not there"
        )
    transcript = route + nonce + their_nonce
    verdict, proof = RESULT.unpack((yield _proof(token, b"caller", transcript), RESULT.size))
    if verdict != ACCEPTED or not hmac.compare_digest(proof, _proof(token, b"server", transcript)):
        raise AuthenticationError("the tokens differ")
    return nonce


def as_server(token: str, job_id: str | None) -> Exchange:
    """The server's side, from after the route: a worker reads that, and then a job takes over."""
    their_nonce = yield b"", NONCE_BYTES
    nonce = secrets.token_bytes(NONCE_BYTES)
    transcript = make_route(job_id) + their_nonce + nonce
    proof = yield _challenge(ACCEPTED, nonce), PROOF_BYTES
    if not hmac.compare_digest(proof, _proof(token, b"caller", transcript)):
        raise Refusal("the peer has another token", RESULT.pack(WRONG_TOKEN, b""))
    yield RESULT.pack(ACCEPTED, _proof(token, b"server", transcript)), 0
    return their_nonce


def _challenge(verdict: int, nonce: bytes = b"") -> bytes:
    return CHALLENGE.pack(MAGIC, PROTOCOL_VERSION, verdict, nonce)


def _proof(token: str, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(token.encode("utf-8", "surrogatepass"), role + transcript, "sha256")
