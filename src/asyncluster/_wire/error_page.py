"""What a browser is shown in place of an error's JSON. It is one file, since a log server has no others."""

import base64
import hashlib
import html

_STYLE = """
:root { color-scheme: light dark; font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; }
main { max-width: 32em; margin: 16vh auto; padding: 0 16px; }
h1 { margin: 0; font-size: 22px; }
small { color: GrayText; }
"""
STYLE_SOURCE = f"'sha256-{base64.b64encode(hashlib.sha256(_STYLE.encode()).digest()).decode()}'"

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{reason} · asyncluster</title>
<style>{style}</style>
<main><small>asyncluster · error {status}</small><h1>{reason}</h1><p role="alert">{sentence}</p></main>
</html>
"""


def render(status: int, reason: str, message: str) -> str:
    sentence = f"{message[:1].upper()}{message[1:]}.".encode(errors="replace").decode()
    return _PAGE.format(
        status=status, reason=html.escape(reason), style=_STYLE, sentence=html.escape(sentence)
    )
