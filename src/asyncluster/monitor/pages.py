"""The monitor's static files, and the two pages that it fills in itself."""

import html
from importlib import resources

_TYPES = {"css": "text/css", "html": "text/html", "js": "text/javascript", "svg": "image/svg+xml"}


def load_assets() -> dict[str, tuple[bytes, str]]:
    """Return each file's content and type, by name."""
    return {
        file.name: (file.read_bytes(), kind)
        for file in (resources.files(__package__) / "static").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }


def render_jobs(template: bytes, actors: bytes) -> bytes:
    """``actors`` is JSON."""
    return template.replace(b"{actors}", html.escape(actors.decode()).encode())


def render_locked(template: bytes, complaint: str) -> bytes:
    return template.replace(b"{complaint}", html.escape(complaint).encode())
