"""Finding public runs in the DHT."""

import asyncio
from collections.abc import Collection
from contextlib import suppress

from node.dht import entries
from node.dht.client import Dht
from node.errors import Refused, Unavailable, UserError
from node.net.client import Client
from node.net.peers import Peer
from node.protocol.envelope import Signed, verify
from node.protocol.peer import NodeRecord
from node.protocol.run import Head, Run, verify_run

_ASK_SECONDS = 12.0
# The lists keep the keys of nodes that have left. Once one has answered, the rest get this long.
_GRACE_SECONDS = 1.0
_MOST_SUCCESSORS = 8


async def record_of(dht: Dht, key: str, thorough: bool) -> Signed[NodeRecord] | None:
    """Of the nodes behind NAT, only owners are in the DHT."""
    raw = await dht.get(entries.node_key(key), thorough)
    return verify(raw, NodeRecord) if raw else None


async def runs_on_offer(
    dht: Dht,
    client: Client,
    thorough: bool = True,
    also: Collection[str] = (),
    patient: bool = True,
) -> list[tuple[Signed[Run], Head]]:
    """The announced runs that are not finished, and that some peer answers for right now.

    The keys in `also` are asked even if the DHT does not list them. A node that hides its address
    asks a relay that is a worker too only if nobody else offers a run. Unless it is `patient`, the
    search does not wait for a silent node once another has offered a run.
    """

    async def runs_of(key: str, spares_workers: bool) -> list[tuple[Signed[Run], Head]]:
        record = await record_of(dht, key, thorough)
        if not record or record.body.private or (spares_workers and len(record.body.roles) > 1):
            return []
        peer = Peer(record, is_needed=True)
        found = []
        for run_id in record.body.runs:
            with suppress(Unavailable, Refused):
                head = await client.request(peer, f"runs/{run_id}/head", Head.LIMIT)
                run = await listed_run(dht, run_id, thorough) if head else None
                if head and run:
                    found.append((run, verify(head, Head, run_id, run.signer).body))
        return found

    offers: list[tuple[Signed[Run], Head]] = []

    async def ask(key: str, spares_workers: bool, timeout: asyncio.Timeout) -> None:
        found = await runs_of(key, spares_workers)
        offers.extend(found)
        is_open = any(head.state != "finished" for _, head in found)
        if is_open and not patient and not timeout.expired():
            soon = asyncio.get_running_loop().time() + _GRACE_SECONDS
            timeout.reschedule(min(soon, timeout.when() or soon))

    keys = {*await dht.providers(entries.RUNS_TOPIC, thorough), *also}
    rounds = [True, False] if dht.hides else [False]
    for spares_workers in rounds:
        with suppress(TimeoutError):  # One frozen provider must not hide the others' runs.
            async with asyncio.timeout(_ASK_SECONDS) as timeout:
                await asyncio.gather(*(ask(key, spares_workers, timeout) for key in keys))
        if offers:
            break
    oldest_first = sorted(offers, key=lambda offer: offer[1].sequence)
    newest = {run.digest: (run, head) for run, head in oldest_first}
    return [(run, head) for run, head in newest.values() if head.state != "finished"]


async def only_run_on_offer(
    dht: Dht, client: Client, thorough: bool, last: str | None = None
) -> Signed[Run] | None:
    """The one run on offer, or the `last` that was joined if that is among several."""
    runs = [run for run, _ in await runs_on_offer(dht, client, thorough, patient=False)]
    runs = [run for run in runs if run.digest == last] or runs
    if len(runs) > 1:
        names = "; ".join(f"{run.digest} ({run.body.name})" for run in runs)
        raise UserError(f"several runs are on offer; choose one with --run: {names}")
    return runs[0] if runs else None


async def public_run_of(
    dht: Dht,
    client: Client,
    owner: str,
    thorough: bool,
    last: str | None = None,
    ended: Signed[Head] | None = None,
) -> Signed[Run] | None:
    """The owner's present run: its newest on offer, or else the one that follows from the `last`.

    `ended` is the head with which the last one finished, which some peers may not have yet.
    """

    def is_past(run_id: str, head: Head) -> bool:
        return bool(ended and ended.run == run_id and head.sequence <= ended.body.sequence)

    offers = await runs_on_offer(dht, client, thorough, [owner], patient=False)
    own = [(r, h) for r, h in offers if r.signer == owner and not is_past(r.digest, h)]
    if own:
        return max(own, key=lambda offer: offer[1].sequence)[0]
    run_id = last
    for _ in range(_MOST_SUCCESSORS):
        if run_id is None:
            break
        raw = await dht.get(entries.head_key(run_id, owner), thorough)
        head = verify(raw, Head, run_id, owner).body if raw else None
        if ended and ended.run == run_id and (not head or is_past(run_id, head)):
            head = ended.body
        if head and head.state != "finished":
            run = await listed_run(dht, run_id, thorough)
            return run if run and run.signer == owner else None
        run_id = (head and head.successor) or None
    return None


async def listed_run(dht: Dht, run_id: str, thorough: bool) -> Signed[Run] | None:
    raw = await dht.get(entries.run_key(run_id), thorough)
    return verify_run(raw, run_id) if raw else None
