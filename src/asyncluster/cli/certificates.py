"""``asyncluster certificates``: the cluster's own authority, and one certificate for all its machines."""

import datetime
import ipaddress
import os
import shlex
import socket
from pathlib import Path

import click
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from asyncluster._wire import http, tls, tokens

_CLOCK_SKEW = datetime.timedelta(days=1)
_DAYS = 820  # Apple's systems refuse a certificate of over 825, which includes that day


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--host",
    "hosts",
    multiple=True,
    metavar="NAME",
    help="A name or address at which browsers reach the dashboard or logs. This machine's own are included.",
)
@click.option(
    "--days", type=click.IntRange(1, 36500), default=_DAYS, show_default=True, help="How long they last."
)
def certificates(folder: Path, hosts: tuple[str, ...], days: int) -> None:
    """Make a FOLDER for --tls. Every machine of the cluster needs a copy."""
    if taken := [
        name for name in (tls.AUTHORITY, tls.CERTIFICATE, tls.KEY) if os.path.lexists(folder / name)
    ]:
        raise click.ClickException(f"{folder / taken[0]} exists, and is left alone; name another folder")
    given = [name.strip() for text in hosts for name in text.split(",") if name.strip()]
    own = ["localhost", "127.0.0.1", "::1", socket.gethostname(), *map(http.public_host, ("0.0.0.0", "::"))]
    files = make_files([*given, *own], days)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name, data in files.items():
        with open(os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
            file.write(data)
    click.echo(
        f"Made {', '.join(files)} in {folder}, valid for {days} days.\n"
        "Copy the folder to each machine, and there:\n"
        f"  export {tokens.TLS_VARIABLE}={shlex.quote(str(folder.absolute()))}"
    )


def make_files(hosts: list[str], days: int) -> dict[str, bytes]:
    """The authority's key is thrown away, so that nobody can ever sign anything else with it."""
    authority_key, key = ec.generate_private_key(ec.SECP256R1()), ec.generate_private_key(ec.SECP256R1())
    issuer = _name(f"asyncluster authority {os.urandom(4).hex()}")
    now = datetime.datetime.now(datetime.UTC)

    def sign(subject: x509.Name, own: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType) -> bytes:
        is_authority = own is authority_key
        usage = x509.KeyUsage(not is_authority, False, False, False, False, is_authority, False, False, False)
        lifetime = now - _CLOCK_SKEW, now + datetime.timedelta(days)
        builder = x509.CertificateBuilder(
            issuer, subject, own.public_key(), x509.random_serial_number(), *lifetime
        )
        for critical in x509.BasicConstraints(is_authority, 0 if is_authority else None), usage:
            builder = builder.add_extension(critical, critical=True)
        for extension in (
            x509.SubjectKeyIdentifier.from_public_key(own.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()),
            *extensions,
        ):
            builder = builder.add_extension(extension, critical=False)
        return builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)

    names = x509.SubjectAlternativeName(list(dict.fromkeys(map(_alternative_name, hosts))))
    purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    return {
        tls.AUTHORITY: sign(issuer, authority_key),
        tls.CERTIFICATE: sign(_name("asyncluster"), key, names, purposes),
        tls.KEY: key.private_bytes(
            serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        ),
    }


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        if not set(host).isdisjoint(":/ "):
            raise ValueError(f"--host takes a bare name or address, such as node1, not {host!r}") from None
        return x509.DNSName(host.encode("idna").decode())
