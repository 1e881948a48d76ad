"""What comes of a practice: the device passes, or is turned away until the thresholds widen.

No I/O. Nothing that is found in practice is held against a key.
"""

import logging
from collections.abc import Sequence

from msgspec.structs import asdict

from node import commands
from node.errors import UserError
from node.proof.calibration import CalibrationSample, Honest, suggest, widest
from node.proof.thresholds import CHECKS, PROFILES, Level, at_temperature, is_beyond_noise, limit
from node.protocol.fields import MAX_SENTENCE, short
from node.protocol.findings import Check, Finding
from node.protocol.run import Recipe
from node.protocol.thresholds import Thresholds
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.membership.practice import ROW_GROUPS, Practice, as_rounding

log = logging.getLogger(__name__)


class Practices:
    """Judges each device's practice and history, and keeps the thresholds that are in force."""

    def __init__(self, recipe: Recipe, thresholds: Thresholds, pool: Pool) -> None:
        #: The run's own, widened for the members that the owner has named.
        self.thresholds = thresholds
        self._recipe = recipe
        self._pool = pool

    def judge(
        self,
        member: Member,
        practice: Practice,
        found: Sequence[tuple[Finding, int]],
        by: Member,
        row: int = ROW_GROUPS,
    ) -> None:
        """Add a certified validator's findings to a practice, each with its count of tokens."""
        if practice.failure:
            return
        if any(finding.judgement == "accepted" for finding, _ in found):
            practice.agrees_with(by.device)
        if cause := practice.judge(found, self.thresholds, row):
            self._turn_away(member, practice, cause, by)

    def weighed(
        self, member: Member, practice: Practice | None, finding: Finding, tokens: int, by: Member
    ) -> Finding:
        """A certified validator's finding on a member's work, in the light of its earlier work."""
        if practice is None:
            advice = f"see `{commands.measure_machine()}` on that machine"
            return as_rounding(finding, advice) if is_beyond_noise(finding) else finding
        weighed = practice.fitted(practice.downgraded(finding, by.device), tokens, self.thresholds)
        if practice.doubt.is_broken and not practice.failure:
            self._turn_away(member, practice, finding, by)
        return weighed

    def _turn_away(self, member: Member, practice: Practice, cause: Finding, by: Member) -> None:
        key = short(member.invite.key)
        measured = practice.measured
        why = str(cause)[:200]
        advice = remedy = ""
        if (is_beyond_noise(cause) or cause.check == Check.HISTORY) and measured:
            if cause.check != Check.HISTORY:
                why = self._excesses(measured) or why
            advice = " Try another --engine or --device."
            remedy = " That is more than rounding explains."
            if self._may_be_rounding(measured):
                practice.fitting = suggest(CalibrationSample(self._recipe.precision, measured))
                advice = " Try another --engine, or start again once the owner lets it in by widen."
                command = commands.widen(key)
                remedy = f" If you trust it, `{command}` widens the thresholds to let it in."
        told = f"this machine has failed its practice ({why}). That is not held against it.{advice}"
        practice.failure = told[:MAX_SENTENCE]
        practice.failed = self.thresholds
        practice.has_passed = False
        practice.measured = []
        beat = member.heartbeat
        who = f"{beat.name} (key {key}, {beat.setup or 'on an unknown device'})"
        judge = by.heartbeat.name
        log.warning(
            "%s has failed its practice with %s, and leaves: %s.%s", who, judge, why, remedy
        )

    def widen(self, key: str) -> None:
        """Let in the devices of this key that have failed. The run keeps those thresholds."""
        member = self._pool.edit(key)
        fitting = [each.fitting for each in member.failures if each.fitting]
        if not fitting:
            why = "failed by more than rounding explains" if member.failures else "has not failed"
            raise UserError(f"{member.heartbeat.name} {why} in practice; the thresholds stay")
        member.widened = widest(*fitting, *filter(None, [member.widened]))
        self.reconsider()

    def reconsider(self) -> None:
        """Apply the members' widenings. Whoever has failed other thresholds may try again."""
        members = self._pool.members
        ordered = (member.widened for member in members.values())
        self.thresholds = widest(self.thresholds, *filter(None, ordered))
        for key, member in members.items():
            for roles in (member.practices or {}).values():
                for role, practice in roles.items():
                    if practice.failure and practice.failed != self.thresholds:
                        roles[role] = Practice()
                        self._pool.edit(key)

    def _excesses(self, measured: Honest) -> str:
        """Each statistic that passed `noise`, in the group where it went furthest."""
        found = []
        for name in CHECKS:
            pairs = (
                (getattr(f, name), limit(self.thresholds, "noise", name, n)) for f, n in measured
            )
            value, most = max(pairs, key=lambda pair: pair[0] - pair[1])
            if value > most:
                found.append(f"{name.replace('_', ' ')} {value:.2g}, limit {most:.2g}")
        return "; ".join(found)

    def _may_be_rounding(self, measured: Honest) -> bool:
        """Within what the loosest profile accepts, or else short of this run's fraud."""
        loosest = at_temperature(PROFILES["bf16"], self._recipe.sampling.temperature)
        bounds: list[tuple[Thresholds, Level]] = [(loosest, "noise"), (self.thresholds, "gross")]
        return all(
            value <= max(limit(*bound, name, tokens) for bound in bounds)
            for statistics, tokens in measured
            for name, value in asdict(statistics).items()
        )
