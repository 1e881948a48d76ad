"""Long-polls for the run's next head, at more peers than one when the first is in doubt."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from typing import Any

from node.net.heads import Heads
from node.net.peers import Peer, Peers
from node.net.ranking import Ranking
from node.runtime.concurrency import task_group

#: Another peer is asked after three times the usual gap between heads, within these bounds.
HEDGE_SECONDS, _LONGEST_HEDGE_SECONDS = 0.5, 5.0
#: How far behind the first news of a head a peer may be.
GRACE_SECONDS = 0.5
# A peer that never holds a poll must not spin us.
_PAUSE_SECONDS = 0.5
_MAX_POLLS = 32
_AVERAGING = 0.3
_KIND = "head"

#: Whether the peer gave a head with a sequence number above this one.
Poll = Callable[[Peer, int], Coroutine[Any, Any, bool]]


class HeadFollower:
    def __init__(
        self, heads: Heads, peers: Peers, candidates: Callable[[], list[Peer]], poll: Poll
    ) -> None:
        self._heads = heads
        self._peers = peers
        self._candidates = candidates
        self._poll = poll
        self._ranking = Ranking(peers)
        self._gap = 0.0

    async def run(self) -> None:
        while True:
            while not (candidates := self._candidates()):
                await self._peers.changes.until(self._candidates, 1.0)
            await self._round(self._ranking.order(candidates, _KIND, ventures=True)[0])

    async def _round(self, lead: Peer) -> None:
        """Until there is a newer head, from wherever, or the lead's poll has ended without one."""
        heads, ranking = self._heads, self._ranking
        asked, started = heads.sequence, time.monotonic()
        async with task_group() as group:
            polls = {lead.key: (first := group.create_task(self._poll(lead, asked)))}
            patience = HEDGE_SECONDS
            if ranking.is_proven(lead.key, _KIND):
                patience = min(max(patience, 3 * self._gap), _LONGEST_HEDGE_SECONDS)
            while not await heads.after(asked, _PAUSE_SECONDS) and not first.done():
                if time.monotonic() - started >= patience:
                    for peer in self._next_to_ask(polls):
                        polls[peer.key] = group.create_task(self._poll(peer, asked))

            heard = time.monotonic()
            if heads.sequence > asked:
                self._gap += _AVERAGING * (heard - started - self._gap)
                if not first.done():
                    await asyncio.wait([first], timeout=GRACE_SECONDS)
            lag = time.monotonic() - heard
            delivered = [key for key, poll in polls.items() if poll.done() and poll.result()]
            for key in delivered:
                ranking.delivered(key, _KIND, lag if key == lead.key else 0.0)
            # A poll that ends early and empty is no better than one that is never answered.
            is_early = heard - started < _LONGEST_HEDGE_SECONDS
            if lead.key not in delivered and (heads.sequence > asked or is_early):
                ranking.missed(lead.key, _KIND, lag + min(heard - started, patience))
            for poll in polls.values():
                poll.cancel()

    def _next_to_ask(self, polls: dict[str, asyncio.Task[bool]]) -> list[Peer]:
        """None while the owner or two sure peers are being asked."""
        asking = [key for key, poll in polls.items() if not poll.done()]
        ranking, peers = self._ranking, self._peers
        sure = [key for key in asking if ranking.is_proven(key, _KIND)]
        if any(map(peers.is_owner, asking)) or len(sure) >= 2:
            return []
        count = 1 if len(polls) < 2 or any(map(peers.is_trusted, asking)) else 2 * len(polls)
        others = [peer for peer in self._candidates() if peer.key not in asking]
        return ranking.order(others, _KIND)[: min(count, _MAX_POLLS - len(asking))]
