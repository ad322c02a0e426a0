"""The monitor's static files, and the one page that it fills in itself."""

import html
from collections.abc import Sequence
from importlib import resources

from asyncluster.status import ActorInfo

_TYPES = {"css": "text/css", "html": "text/html", "js": "text/javascript", "svg": "image/svg+xml"}


def load_assets() -> dict[str, tuple[bytes, str]]:
    """Return each file's content and type, by name."""
    return {
        file.name: (file.read_bytes(), kind)
        for file in (resources.files(__package__) / "static").iterdir()
        if (kind := _TYPES.get(file.name.rpartition(".")[2]))
    }


def render_jobs(template: str, actors: Sequence[ActorInfo]) -> str:
    empty = '<tr><td colspan="5" class="empty">This client has no actors that the master remembers.</td></tr>'
    return template.replace("<!-- rows -->", "\n".join(map(_row, actors)) or empty)


def _row(actor: ActorInfo) -> str:
    job_id, title, state, worker, cause = (
        html.escape(text or "")
        for text in (
            actor.job_id,
            actor.name or actor.class_name,
            actor.state,
            actor.worker,
            (actor.cause or "").partition("\n")[0],
        )
    )
    download = f'<a href="ui/download-log?job_id={job_id}">Download</a>' if actor.log_path else ""
    return (
        f'<tr data-job="{job_id}"><td><button class="link">{title}</button> <code>{job_id[:8]}</code></td>'
        f'<td><span class="state" data-state="{state}">{state}</span></td>'
        f'<td>{worker}</td><td title="{cause}">{cause}</td><td>{download}</td></tr>'
    )
