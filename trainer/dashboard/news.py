"""The part of the dashboard that is there from the trainer's start to its end, whatever happens."""

import asyncio
import json
from collections.abc import Mapping
from typing import Any

import msgspec

from node.runtime.monitor import Document
from trainer.dashboard.render import render_page
from trainer.diagnosis.bulletin import LOOK_SECONDS, Bulletin

# A request is held for this many looks, so a page is always there to be told of the trainer's end.
_HELD_LOOKS = 10


def as_json(value: object) -> tuple[str, bytes]:
    return "application/json", json.dumps(value).encode()


def news_of(bulletin: Bulletin) -> dict[str, Any]:
    return {
        "name": bulletin.status.run_name,
        "state": bulletin.state,
        "diagnosis": msgspec.to_builtins(bulletin.diagnosis),
        "progress": bulletin.progress,
    }


def standing_pages(bulletin: Bulletin) -> dict[str, Document]:
    """`Dashboard.pages` take the place of the empty ones once the run is loaded."""

    async def page(_: Mapping[str, str]) -> tuple[str, bytes]:
        return "text/html; charset=utf-8", render_page()

    async def news(query: Mapping[str, str]) -> tuple[str, bytes]:
        for _ in range(_HELD_LOOKS):
            if bulletin.state != query.get("state"):
                break
            await asyncio.sleep(LOOK_SECONDS)
        return as_json(news_of(bulletin))

    async def nothing(_: Mapping[str, str]) -> tuple[str, bytes]:
        return as_json(None)

    return {"/": page, "/news": news, "/state": nothing}
