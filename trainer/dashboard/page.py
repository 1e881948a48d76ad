"""The page as one HTML file: live if it is given no state, or else a record of that state."""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any


def render_page(state: dict[str, Any] | None = None) -> bytes:
    page, style, script = (
        resources.files(__package__).joinpath(f"page.{kind}").read_text("utf-8")
        for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # A node's name or a model's text could otherwise close the element that holds them.
    data = json.dumps(state).replace("<", "\\u003c")
    return Template(page).substitute(style=style, script=script, digest=digest, state=data).encode()
