"""Where the cluster token, and the folder for TLS, come from."""

import contextlib
import os
import secrets
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from asyncluster._wire.addresses import tidy
from asyncluster.errors import AuthenticationError

TOKEN_VARIABLE = "ASYNCLUSTER_TOKEN"
TLS_VARIABLE = "ASYNCLUSTER_TLS"
MAX_TOKEN_FILE_BYTES = 4096

TlsFolder = str | os.PathLike[str] | None


@dataclass(frozen=True)
class Credentials:
    """The token with the folder for TLS, so that whatever proves the one also uses the other."""

    token: str = field(repr=False)
    tls: str | None = None


def find_credentials(token: str | None = None, tls: TlsFolder = None) -> Credentials:
    return Credentials(find_token(token), find_tls(tls))


def find_tls(given: TlsFolder) -> str | None:
    """Return ``given``, else the variable's folder, else None."""
    if given is None and not (given := tidy(os.environ.get(TLS_VARIABLE, ""))):
        return None
    if not (isinstance(given, str | os.PathLike) and os.fspath(given)):
        raise TypeError(f"tls is a folder that `asyncluster certificates DIR` has made, not {given!r}")
    from asyncluster._wire import tls

    tls.check_folder(folder := os.path.abspath(os.path.expanduser(given)))
    return folder


def find_token(given: str | None = None) -> str:
    """Return ``given``, else the variable's token, else the user's own, which is made on first use."""
    if given is not None:
        if not isinstance(given, str):
            raise TypeError(f"a token is a string, not {type(given).__name__}")
        if not tidy(given):
            raise AuthenticationError("the token is empty; pass the one that `asyncluster token` prints")
        return tidy(given)
    if from_variable := tidy(os.environ.get(TOKEN_VARIABLE, "")):
        return from_variable
    path = default_token_path()
    if not os.path.exists(path):
        _create(path)
    return read_token(path)


def default_token_path() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "asyncluster", "token")


def new_token() -> str:
    return secrets.token_hex(32)


def read_token(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_TOKEN_FILE_BYTES + 1)
        # PowerShell's `>` writes UTF-16.
        token = tidy(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8"))
    except OSError as error:
        raise AuthenticationError(f"cannot read the token file {path}: {error.strerror}") from None
    except UnicodeError:
        token = ""
    if len(token.splitlines()) != 1 or len(data) > MAX_TOKEN_FILE_BYTES:
        raise AuthenticationError(
            f"{path} does not hold a token; it should be the one line that `asyncluster token` prints"
        )
    return token


def _create(path: Path) -> None:
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:  # mode 0600
            draft.write(new_token() + "\n")
            draft.flush()
            os.fsync(draft.fileno())
            # A link appears whole or not at all, so processes that race here agree on one token.
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    except OSError as error:
        raise AuthenticationError(
            f"cannot create the token file {path} ({error.strerror}); set ${TOKEN_VARIABLE} instead"
        ) from None
