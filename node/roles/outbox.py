"""A worker's finished submissions, until the owner has them. No I/O."""

from collections import Counter, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from node.bounded import keep_newest
from node.errors import Refused
from node.protocol.envelope import Signed
from node.protocol.pool import MAX_SUBMISSION_GROUPS, Receipt, Submission
from node.protocol.run import Opening, Policy, Sampling

# Completion tokens in one submission: enough to fill a batch, few enough to arrive in time.
_CPU_TOKENS, _GPU_TOKENS = 1 << 12, 1 << 19
# A worker generates no further ahead of its line than this.
_MAX_UNSENT = 2
_REMEMBERED_STEPS = 64
# These refusals mean "later". After any other, the same submission would only be refused again.
_PASSING = ("busy", "not-invited")


@dataclass(frozen=True)
class Slate:
    """Slots to fill. `resets` is the outbox's count for their step when they were taken."""

    step: int
    policy: Policy
    slots: range
    resets: int


class Outbox:
    def __init__(self) -> None:
        #: For each step, the slots that have been generated.
        self.made: dict[int, int] = {}
        #: Each submission with its file, in the order in which they must arrive.
        self.unsent: deque[tuple[Signed[Submission], bytes]] = deque()
        self._resets: Counter[int] = Counter()

    @property
    def has_room(self) -> bool:
        return len(self.unsent) < _MAX_UNSENT

    def slate(self, opening: Opening, first: int, at_once: int) -> Slate:
        slots = range(first, opening.slots)[:at_once]
        return Slate(opening.step, opening.policy, slots, self._resets[opening.step])

    def slate_from_head(
        self, openings: Iterable[Opening], filled: Mapping[int, int], at_once: int
    ) -> Slate | None:
        """For an owner that gives no allowances. `filled` is its own count."""
        for opening in openings:
            first = max(self.made.get(opening.step, 0), filled.get(opening.step, 0))
            if first < opening.slots:
                return self.slate(opening, first, at_once)
        return None

    def add(self, slate: Slate, submission: Signed[Submission], parquet: bytes) -> None:
        """Slots that follow some which were lost meanwhile could only be refused."""
        if slate.resets == self._resets[slate.step]:
            self.unsent.append((submission, parquet))
            self.made.pop(slate.step, None)
            self.made[slate.step] = submission.body.slots.stop
            keep_newest(self.made, _REMEMBERED_STEPS)

    def answered(self, answer: Receipt | Refused) -> bool:
        """The owner's answer to the first unsent submission. Returns whether it took it."""
        if isinstance(answer, Refused) and answer.reason in _PASSING:
            return False
        step = self.unsent.popleft()[0].body.step
        if isinstance(answer, Receipt) and answer.outcome not in ("stale", "duplicate"):
            return True
        # The owner's count of the step's slots is the one that holds, so start again from there.
        self.unsent = deque(each for each in self.unsent if each[0].body.step != step)
        self.made.pop(step, None)
        self._resets[step] += 1
        keep_newest(self._resets, _REMEMBERED_STEPS)
        return False


def groups_at_once(sampling: Sampling, has_gpu: bool) -> int:
    tokens = _GPU_TOKENS if has_gpu else _CPU_TOKENS
    return min(MAX_SUBMISSION_GROUPS, max(1, tokens // (sampling.group_size * sampling.max_tokens)))
