"""What the owner has learned of each friend: its pace, and whether its gradients are right. No I/O.

Nobody is slashed here. A friend is trusted, so a wrong gradient means a broken card or driver.
"""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from statistics import median_low

import numpy as np
from numpy.typing import NDArray

from node import commands
from node.protocol.fields import short
from node.protocol.run import Precision
from trainer.pool.gradients.division import Pace
from trainer.pool.membership.members import Pool

#: The share of a friend's jobs that the owner computes too.
AUDIT_RATE = 0.05
# How far two machines' gradients may lie apart, as a share of the length of the owner's. On a real
# model, rounding moves one by 0.4% in fp16 and by 3% in bf16. Several ranks compute in bf16.
_TOLERANCE: dict[Precision, float] = {"fp32": 0.02, "fp16": 0.25, "bf16": 0.25}
# One wrong gradient can be chance. Each audit that passes takes back a part of a strike.
_STRIKES = 2.0
_FORGIVEN = 0.25
# A pace is the median of this many jobs, so that one accident does not change it.
_TIMED_JOBS = 3
# After this many failures in a row, a friend is only tried when an audit is drawn.
_TRIES = 3

log = logging.getLogger(__name__)


@dataclass
class Timings:
    """A machine's latest jobs."""

    _seconds_a_token: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_JOBS))
    _delays: deque[float] = field(default_factory=lambda: deque(maxlen=_TIMED_JOBS))

    def note(self, tokens: float, computing: float, delay: float = 0.0) -> None:
        self._seconds_a_token.append(max(computing, 1e-6) / tokens)
        self._delays.append(max(delay, 0.0))

    @property
    def pace(self) -> Pace | None:
        if not self._delays:
            return None
        return Pace(1 / median_low(self._seconds_a_token), median_low(self._delays))

    @property
    def is_settled(self) -> bool:
        return len(self._delays) == _TIMED_JOBS


@dataclass
class Friend:
    """One device of a certified key. No gradient of it counts unless it `has_passed` an audit."""

    device: str
    timings: Timings = field(default_factory=Timings)
    has_passed: bool = False
    strikes: float = 0.0
    #: Why each of its latest jobs failed, by its own word, since the last that did not.
    failures: deque[str] = field(default_factory=lambda: deque(maxlen=_TRIES))
    #: Whether it has had a job in the latest step.
    is_in_use: bool = False


class Friends:
    """The friends by their keys. `rng` draws the audits."""

    def __init__(self, pool: Pool, precision: Precision, rng: Callable[[], float]) -> None:
        self._pool = pool
        self._tolerance = _TOLERANCE[precision]
        self._rng = rng
        self._known: dict[str, Friend] = {}

    def __getitem__(self, key: str) -> Friend:
        return self._known[key]

    def meet(self, key: str) -> None:
        """Note that it asks for a job. Nothing is known of a device that it has changed to."""
        device = self._pool.members[key].device
        if key not in self._known or self._known[key].device != device:
            self._known[key] = Friend(device)

    def at_work(self) -> list[str]:
        """Those that have asked for a job, and may still have one."""
        pool = self._pool
        alive = (key for key in self._known if pool.is_at_work(key, "inference"))
        return [key for key in alive if not pool.members[key].fault]

    def is_due(self, key: str) -> bool:
        """Whether its job in the step that begins is to be an audit. Ask once for each step.

        An audit also times a friend that gets no other job, whose first ones may have been slow.
        """
        friend = self[key]
        was_in_use, friend.is_in_use = friend.is_in_use, False
        is_unknown = not friend.has_passed or not (was_in_use or friend.timings.is_settled)
        return self._rng() < AUDIT_RATE or (is_unknown and len(friend.failures) < _TRIES)

    def audit(self, key: str, found: NDArray[np.float64], expected: NDArray[np.float64]) -> bool:
        """Judge a friend's gradient by the owner's of the same samples, each as its sketch."""
        with np.errstate(all="ignore"):
            off = float(np.linalg.norm(found - expected) / np.linalg.norm(expected))
        if off <= self._tolerance:
            friend = self[key]
            friend.has_passed = True
            friend.strikes = max(0.0, friend.strikes - _FORGIVEN)
            return True
        if np.isfinite(off):
            limit = f"{self._tolerance:.0%}"
            self.strike(key, f"was {off:.0%} off the owner's of the same samples; limit {limit}")
        else:
            self.strike(key, "was not finite, and the owner's of the same samples was")
        return False

    def strike(self, key: str, how: str) -> None:
        """`how` goes on from 'its gradient'."""
        friend = self[key]
        friend.has_passed = False
        friend.strikes += 1
        if friend.strikes < _STRIKES:
            return log.info("the gradient of %s %s, so it is audited again", self._name(key), how)
        member = self._pool.edit(key)
        member.faulty_device, member.faulty_for = friend.device, f"its gradient {how}"
        self._known[key] = Friend(friend.device)
        return log.warning(
            "%s gets no more gradient jobs or groups to check, since %s. Its card or its driver "
            "may be broken; once that is mended, run `%s`",
            self._name(key),
            member.fault,
            commands.certify(short(key)),
        )

    def fail(self, key: str, cause: str) -> None:
        """Note that it could not do its job. After a second failure it must pass an audit again."""
        friend = self[key]
        if cause not in friend.failures:
            log.warning("%s could not do a gradient job: %s", self._name(key), cause)
        friend.has_passed = friend.has_passed and not friend.failures
        friend.failures.append(cause)

    def _name(self, key: str) -> str:
        return f"{self._pool.members[key].heartbeat.name} (key {short(key)})"
