"""Long-polls for the run's next head, at more peers than one when the first is in doubt."""

import math
from collections.abc import Awaitable, Callable

from node.net.heads import Heads
from node.net.hedging import Attempt, HedgedRequest
from node.net.peers import Peer, Peers
from node.runtime.concurrency import loop_time

#: Another peer is asked after three times the usual gap between heads, within these bounds.
HEDGE_SECONDS = 0.5
_LONGEST_HEDGE_SECONDS = 5.0
#: How far behind the first news of a head a peer may be.
GRACE_SECONDS = 0.5
# A peer that never holds a poll must not spin us.
_PAUSE_SECONDS = 0.5
_MAX_POLLS = 32
_AVERAGING = 0.3
_KIND = "head"

#: The peers that may be polled now, out of the owner and its relays.
Candidates = Callable[[], list[Peer]]
#: Whether the peer gave a head with a sequence number above this one.
Poll = Callable[[Peer, int], Awaitable[bool]]


async def follow_head(heads: Heads, peers: Peers, candidates: Candidates, poll: Poll) -> None:
    gap = 0.0
    while True:
        asked, started = heads.sequence, loop_time()
        request = _HedgedHeadPoll(heads, peers, candidates, poll, gap)
        await request.hedge()
        if request.waited is not None:
            gap += _AVERAGING * (request.waited - gap)
        await heads.after(asked, started + _PAUSE_SECONDS - loop_time())


class _HedgedHeadPoll(HedgedRequest[Attempt]):
    """The policy for one head. The first peer that is asked is the lead.

    It is over when there is a newer head, from wherever, or the lead's poll has ended without one.
    """

    def __init__(
        self, heads: Heads, peers: Peers, candidates: Candidates, poll: Poll, usual_gap: float
    ) -> None:
        super().__init__(peers.changes, heads.changes)
        #: How long the head took to come after the lead was asked, if it came.
        self.waited: float | None = None
        self._heads = heads
        self._peers = peers
        self._ranking = peers.ranking
        self._candidates = candidates
        self._poll = poll
        self._usual_gap = usual_gap
        self._sequence = heads.sequence
        self._lead: Attempt | None = None
        self._asked: set[str] = set()
        self._delivered: list[str] = []
        self._paused_until = -math.inf

    def is_over(self) -> bool:
        has_lead_ended = self._lead is not None and self._lead.peer.key not in self.open
        return has_lead_ended or self._heads.sequence > self._sequence

    def next_choice_at(self, now: float) -> float:
        if self._is_covered():
            return math.inf
        if now < self._paused_until:
            return self._paused_until
        return self._peers.next_route_at(now)

    def choose(self, now: float) -> list[Attempt]:
        if self._is_covered() or now < self._paused_until:
            return []
        idle = {peer.key: peer for peer in self._candidates() if peer.key not in self.open}
        order = self._ranking.order(idle, _KIND, ventures=self._lead is None)
        if not order:
            return []
        if self._lead is None:
            self._lead = Attempt(idle[order[0]], now, now + self._patience(order[0]))
            return [self._lead]
        count = 1
        if len(self._asked) >= 2 and not any(map(self._peers.policy.is_trusted, self.open)):
            count = 2 * len(self._asked)  # One good relay may be among many deaf ones.
        count = min(count, _MAX_POLLS - len(self.open))
        if count:
            self._paused_until = now + _PAUSE_SECONDS
        return [Attempt(idle[key], now, self._paused_until) for key in order[:count]]

    async def ask(self, attempt: Attempt) -> None:
        self._asked.add(attempt.peer.key)
        if await self._poll(attempt.peer, self._sequence):
            self._delivered.append(attempt.peer.key)

    async def conclude(self) -> None:
        lead = self._lead
        if lead is None:
            return
        heard = loop_time()
        has_come = self._heads.sequence > self._sequence
        if has_come:
            self.waited = heard - lead.started
            await self.wait_for(lead, GRACE_SECONDS)
        lag = loop_time() - heard
        for key in self._delivered:
            self._ranking.delivered(key, _KIND, lag if key == lead.peer.key else 0.0)
        # A poll that ends early and empty is no better than one that is never answered.
        is_early = heard - lead.started < _LONGEST_HEDGE_SECONDS
        if lead.peer.key not in self._delivered and (has_come or is_early):
            waited = max(heard - lead.started, 0.0 if has_come else _PAUSE_SECONDS)
            self._ranking.missed(lead.peer.key, _KIND, lag + min(waited, lead.due - lead.started))

    def _patience(self, key: str) -> float:
        if self._ranking.of(key).is_proven(_KIND):
            return min(max(HEDGE_SECONDS, 3 * self._usual_gap), _LONGEST_HEDGE_SECONDS)
        return HEDGE_SECONDS

    def _is_covered(self) -> bool:
        """Whether the owner or two proven peers are being asked."""
        proven = [key for key in self.open if self._ranking.of(key).is_proven(_KIND)]
        return len(proven) >= 2 or any(map(self._peers.policy.is_owner, self.open))
