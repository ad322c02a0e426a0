"""Addresses as people type them."""

import asyncio
import ipaddress
import os
import re
import socket
from typing import NamedTuple

ADDRESS_VARIABLE = "ASYNCLUSTER_ADDRESS"
DEFAULT_PORT = 8010

_HOST_AND_PORT = re.compile(r"(?:\[(?P<v6>[^\]]+)\]|(?P<name>[\w.-]*)) *(?:: *(?P<port>[0-9]{1,5}))?")


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def tidy(text: str) -> str:
    """Strip what editors and shells leave around a value: a BOM, white space, a pair of quotes."""
    text = text.lstrip("\ufeff").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1].strip()
    return text


def parse_address(text: str, *, default_port: int = DEFAULT_PORT) -> Address:
    """Read ``HOST:PORT``, ``[IPv6]:PORT``, ``:PORT`` or a host alone, with or without ``tcp://``."""
    if not isinstance(text, str):
        raise TypeError(f"an address is a string such as 'localhost:{DEFAULT_PORT}', not {text!r}")
    bare = re.sub(r"(?i)^tcp://", "", tidy(text)).removesuffix("/")
    if _as_ip(bare):
        return Address(bare, default_port)
    match = _HOST_AND_PORT.fullmatch(bare)
    if (
        not bare
        or bare.isdigit()
        or not match
        or (match["v6"] and not _as_ip(match["v6"]))
        or int(match["port"] or 0) > 65535
    ):
        raise ValueError(
            f"{text!r} is not an address; write HOST:PORT, as in node1:{DEFAULT_PORT} or [::1]:{DEFAULT_PORT}"
        )
    return Address(match["v6"] or match["name"] or "127.0.0.1", int(match["port"] or default_port))


def parse_listen_address(host: str, port: int) -> Address:
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535:
        raise ValueError(f"a port is a number from 0 (any free one) to 65535, not {port!r}")
    address = parse_address(host, default_port=port)
    if address.port != port:
        raise ValueError(f"the host {host!r} includes a port; give the port separately")
    return address


def address_from_environment() -> str | None:
    return tidy(os.environ.get(ADDRESS_VARIABLE, "")) or None


async def resolve(host: str) -> list[str]:
    """Return the host's IP addresses, IPv4 first. Numbers and ``localhost`` need no resolver."""
    if _as_ip(host):
        return [host]
    if host.lower() == "localhost":
        return ["127.0.0.1", "::1"]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except UnicodeError:
        raise socket.gaierror(socket.EAI_NONAME, "Name is not valid") from None
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=lambda ip: ":" in ip)


def is_wildcard(host: str) -> bool:
    return bool((ip := _as_ip(host)) and ip.is_unspecified)


def is_loopback(host: str) -> bool:
    return host.lower() == "localhost" or bool((ip := _as_ip(host)) and ip.is_loopback)


def reachable_here(address: Address) -> Address:
    """Return where this machine reaches a server that is bound to ``address``."""
    if is_wildcard(address.host):
        return Address("::1" if ":" in address.host else "127.0.0.1", address.port)
    return address


def _as_ip(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
