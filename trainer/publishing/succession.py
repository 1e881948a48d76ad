"""Tells the nodes that wait in a home's earlier runs which run has taken their place."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from node.dht import entries
from node.dht.client import Dht
from node.errors import Refused
from node.protocol.envelope import Key, Signed, verify
from node.protocol.run import Head
from node.runtime.home import Home
from trainer.state.results import Results

# A node in a still older run finds the owner's among those on offer.
_MOST_RUNS = 4
_AGAIN_SECONDS = 120.0
_END_SECONDS = 3.0


def final_heads(home: Home, others: Sequence[Results], successor: str) -> list[Signed[Head]]:
    """For each of the newest runs, its last head again: finished, and naming the successor."""
    heads, note = [], f"its owner has gone on to run {successor}"
    for results in others[:_MOST_RUNS]:
        run_id, known = results.run.digest, list[Head]()
        for path in (home.path / "runs" / run_id / "head", results.last_head):
            with suppress(OSError, Refused):
                known.append(verify(path.read_bytes(), Head, run_id, home.key.public).body)
        if last := max(known, key=lambda head: head.sequence, default=None):
            sequence = max(home.next_sequence(), last.sequence + 1)
            ended = replace(last, sequence=sequence, state="finished", open_steps=(), note=note)
            heads.append(home.key.sign(replace(ended, successor=successor).for_anyone(), run_id))
    return heads


async def announce_end(dht: Dht, key: Key, last: Signed[Head]) -> None:
    """For the members of a private run that were cut off at its end. It tells them nothing more."""
    blank = key.sign(last.body.for_anyone(), last.run)
    with suppress(TimeoutError):
        async with asyncio.timeout(_END_SECONDS):
            await dht.put(entries.head_key(last.run, last.signer), blank.raw)


async def announce_final_heads(dht: Dht, heads: Sequence[Signed[Head]]) -> None:
    """Soon again at first, since a trainer that is its own bootstrap starts with no peers."""
    pause = 2.0
    while True:
        for head in heads:
            await dht.put(entries.head_key(head.run, head.signer), head.raw)
        pause = min(2 * pause, _AGAIN_SECONDS)
        await asyncio.sleep(pause)
