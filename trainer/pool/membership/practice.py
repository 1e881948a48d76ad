"""How one device of a key rounds: its practice, and then its history. No I/O."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from node.errors import Refused
from node.proof.history import History
from node.proof.thresholds import is_beyond_noise, statistics_of
from node.protocol.findings import Check, Finding
from node.protocol.pool import PRACTICE
from node.protocol.thresholds import Statistics, Thresholds
from trainer.pool.membership.trust import Trust

#: Practice is passed by a row of this many groups, or of fewer that have this many tokens.
ROW_GROUPS = 8
ROW_TOKENS = 4096
#: A validator needs fewer. It draws no tokens, and few groups come its way.
VALIDATORS_ROW = 2
# It is failed by this many groups beyond `noise`. One can be chance.
_MISSES = 3
# A device practises again after a row of groups that do not fit its history, but only this often.
_MAX_ROUNDS = 8
# No practice is longer, but one submission may be.
_KEPT_GROUPS = _MISSES * ROW_GROUPS
_KEPT_DEVICES = 64
# A device is near the thresholds if its history is beyond this share of `noise`.
_NEAR = 0.5


@dataclass
class Practice:
    """One device's record. It is under way until it `has_passed` or has a `failure`."""

    has_passed: bool = False
    #: What its node is told, the thresholds that it failed, and any that it would have passed.
    failure: str = ""
    failed: Thresholds | None = None
    fitting: Thresholds | None = None
    #: The statistics and tokens of the groups that it would fail by, and the tokens of its row's.
    measured: list[tuple[Statistics, int]] = field(default_factory=list)
    row: list[int] = field(default_factory=list)
    misses: int = 0
    history: History = field(default_factory=History)
    #: Once it has passed: the groups in a row that have not fitted its history.
    unfitting: int = 0
    rounds: int = 1
    #: False from the start of a later round until its first slots. What comes till then is work.
    has_begun: bool = True
    #: The sequential test of a device near the thresholds, which turns it away and does not slash.
    doubt: Trust = field(default_factory=Trust)
    #: The certified validators' devices that have agreed with this one, each by a short digest.
    agreed_with: list[str] = field(default_factory=list)

    def check(self) -> None:
        if self.failure:
            raise Refused(PRACTICE, self.failure)

    def groups_left(self, tokens_each: float) -> int:
        by_tokens = math.ceil((ROW_TOKENS - sum(self.row)) / tokens_each)
        return max(1, min(ROW_GROUPS - len(self.row), by_tokens))

    def judge(
        self, found: Sequence[tuple[Finding, int]], thresholds: Thresholds, row: int
    ) -> Finding | None:
        """Take in findings, each with its tokens. Returns the one that it has failed by, if any.

        A doubt that is not of the statistics, as of a reward, is no matter of the device.
        """
        causes = [finding for finding, _ in found if finding.judgement == "fraud"]
        for finding, tokens in found:
            if statistics := statistics_of(finding):
                self.measured = [*self.measured, (statistics, tokens)][-_KEPT_GROUPS:]
            if is_beyond_noise(finding):
                self.row = []
                self.misses += 1
                if self.misses >= _MISSES:
                    causes.append(finding)
            else:
                self.row.append(tokens)
                self.history = (
                    self.history.after(statistics, tokens) if statistics else self.history
                )
        if causes:
            return min(causes, key=is_beyond_noise)  # First any that rounding cannot explain.
        if len(self.row) >= row or sum(self.row) >= ROW_TOKENS:
            if excess := self.history.excess(thresholds):
                return Finding("inconclusive", Check.HISTORY, excess)
            self.has_passed = True
            self.measured = []
            self.row = []
            self.misses = 0
        return None

    def agrees_with(self, device: str) -> None:
        if device not in self.agreed_with:
            self.agreed_with = [*self.agreed_with, device][-_KEPT_DEVICES:]

    def downgraded(self, finding: Finding, device: str) -> Finding:
        """A validator's device that has never agreed with this one may be the one that is off."""
        if finding.judgement == "accepted":
            self.agrees_with(device)
        elif self.agreed_with and device not in self.agreed_with and _is_measured(finding):
            self._count_unfitting()
            return as_rounding(finding, "that validator has yet to agree with this device")
        return finding

    def fitted(self, finding: Finding, tokens: int, thresholds: Thresholds) -> Finding:
        """For work that is no practice. An approval stands only if the group fits the history."""
        if finding.judgement != "accepted":
            return self._doubted(finding, tokens, thresholds)
        self.doubt.confirm()
        objection = None if self.has_passed else "its device has to practise again"
        if not objection and (statistics := statistics_of(finding)):
            if objection := self.history.objection(statistics, tokens, thresholds):
                self._count_unfitting()
            else:
                self.history, self.unfitting = self.history.after(statistics, tokens), 0
        if objection:
            return replace(finding, judgement="inconclusive", check=Check.HISTORY, detail=objection)
        return finding

    def _doubted(self, finding: Finding, tokens: int, thresholds: Thresholds) -> Finding:
        """Practice is short, so a device that is often marginal can pass it by luck."""
        is_marginal = finding.judgement == "inconclusive" and finding.check != Check.ROUTING
        is_near = (
            is_marginal and is_beyond_noise(finding) and self.history.excess(thresholds, _NEAR)
        )
        if not (is_near and (statistics := statistics_of(finding))):
            return finding
        self.measured = [*self.measured, (statistics, tokens)][-_KEPT_GROUPS:]
        self.doubt.doubt(marginal=True)
        return as_rounding(finding, "this device is near the thresholds")

    def _count_unfitting(self) -> None:
        """A new driver, or a validator on other hardware, changes how an honest device rounds."""
        if self.has_passed:
            self.unfitting += 1
        if self.unfitting >= ROW_GROUPS and self.rounds < _MAX_ROUNDS:
            self.has_passed = False
            self.has_begun = False
            self.history = History()
            self.measured = []
            self.unfitting = 0
            self.rounds += 1


def as_rounding(finding: Finding, why: str) -> Finding:
    """Such a finding drops the group, and blames nobody."""
    return replace(
        finding, judgement="inconclusive", check=Check.ROUNDING, detail=f"{finding}; {why}"
    )


def _is_measured(finding: Finding) -> bool:
    return is_beyond_noise(finding) and statistics_of(finding) is not None
