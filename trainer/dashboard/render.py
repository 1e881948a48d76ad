"""The page as one HTML file: live if it is given no state, or else a record of that state."""

import base64
import hashlib
import json
from importlib import resources
from string import Template
from typing import Any

# uPlot 1.6.32 is as its authors publish it, under the licence beside it.
_STYLES = ("uplot/uPlot.min.css", "page.css")
_SCRIPTS = (
    "uplot/uPlot.iife.min.js",
    "dom.js",
    "charts.js",
    "members.js",
    "rollouts.js",
    "diagnosis.js",
    "page.js",
)


def render_page(state: dict[str, Any] | None = None) -> bytes:
    def joined(*names: str) -> str:
        folder = resources.files(__package__) / "page"
        return "\n".join(folder.joinpath(name).read_text("utf-8") for name in names)

    style = joined(*_STYLES)
    script = joined(*_SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    # A node's name or a model's text could otherwise close the element that holds them.
    data = json.dumps(state).replace("<", "\\u003c")
    parts = {"style": style, "script": script, "digest": digest, "state": data}
    return Template(joined("page.html")).substitute(parts).encode()
