"""Calling a server, and putting into words why that failed."""

import socket
import ssl
from dataclasses import dataclass

from asyncluster._runtime.tasks import patiently
from asyncluster._wire import handshake, sockets, tls
from asyncluster._wire.addresses import Address
from asyncluster._wire.frames import ProtocolError
from asyncluster._wire.tokens import TOKEN_VARIABLE, Credentials
from asyncluster.errors import AuthenticationError, ClusterError, NotConnectedError

CONNECT_SECONDS = 10.0
_ATTEMPTS = 3


class Refused(NotConnectedError):
    """The other end is there and will not have us, so that trying again is of no use."""


@dataclass(frozen=True)
class Target:
    """What is expected at an address. The rest are parts of the sentences for when it is not found."""

    route: str | None = None
    opening: str = ""
    if_unreachable: str = ""
    if_absent: str = "the actor is not there"
    owner: str = "the cluster"
    if_other_token: str = (
        "run `asyncluster token` on the master's machine and pass the result in "
        f"${TOKEN_VARIABLE}, --token-file or token="
    )

    def refusal(self, address: Address, reason: object) -> str:
        return f"{self.opening.replace('{}', str(address))}{reason}"

    def unreachable(self, address: Address, reason: object) -> str:
        return self.refusal(address, reason) + self.if_unreachable


MASTER = Target(
    opening="cannot join a master at {}: ",
    if_unreachable="; check the address, or start one with `asyncluster master` "
    "(and --host for other machines)",
)
STORE = Target(
    handshake.STORE_ROUTE,
    opening="cannot reach the store of the cluster at {}: ",
    if_unreachable="; check the address, and that a master is running there",
    if_absent="it has none; start the master with --store DIR",
)


async def dial(
    address: Address, credentials: Credentials, target: Target, patience: float | None
) -> tuple[socket.socket, bytes]:
    """Connect and prove the token. Returns the socket, and the name that the server knows it by.

    Only ``patience`` limits the wait for the server's answer: a job answers between methods.
    """
    if credentials.tls:
        tls.check_folder(credentials.tls)
    for _ in range(_ATTEMPTS):
        try:
            sock = await patiently(CONNECT_SECONDS, sockets.connect(address))
            with sockets.closed_on_error(sock):
                exchange = sockets.introduce(sock, credentials, target.route)
                return sock, await (exchange if patience is None else patiently(patience, exchange))
        except (EOFError, ConnectionResetError, BrokenPipeError):
            reason = "it hung up during the handshake"  # perhaps while another thread held the GIL
        except handshake.Rejected as rejection:
            raise _explain(rejection, address, target) from None
        except ProtocolError as error:
            raise Refused(target.refusal(address, error)) from None
        except ssl.SSLError as error:
            reason = getattr(error, "verify_message", None) or str(error.reason).lower().replace("_", " ")
            raise AuthenticationError(
                f"TLS with {target.owner} at {address} failed ({reason}); give both ends copies of one "
                "folder from `asyncluster certificates`, and check that it has not expired"
            ) from None
        except OSError as error:
            reason = error.strerror or str(error) or "no answer came"
            break
    raise NotConnectedError(target.unreachable(address, reason))


async def dial_master(
    address: Address, credentials: Credentials, patience: float = sockets.HANDSHAKE_SECONDS
) -> socket.socket:
    return (await dial(address, credentials, MASTER, patience))[0]


def _explain(rejection: handshake.Rejected, address: Address, target: Target) -> ClusterError:
    if mismatch := {
        handshake.WRONG_TOKEN: f"has a different token; {target.if_other_token}",
        handshake.NEEDS_TLS: "uses TLS and this process does not; "
        "name its folder in --tls, tls= or $ASYNCLUSTER_TLS",
        handshake.HAS_NO_TLS: "does not use TLS and this process does; give both the same --tls, or neither",
    }.get(rejection.verdict):
        return AuthenticationError(f"{target.owner} at {address} {mismatch}")
    reason = {
        handshake.OTHER_PROTOCOL: "what answers there is not asyncluster; check the port",
        handshake.WRONG_VERSION: f"it speaks protocol {rejection.version} and this process speaks protocol "
        f"{handshake.PROTOCOL_VERSION}; install the same asyncluster on both",
    }.get(rejection.verdict, target.if_absent)
    return Refused(target.refusal(address, reason))
