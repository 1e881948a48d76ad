"""Dishonest validators."""

from pathlib import Path

from node.compute.checker import Compute
from node.protocol.pool import Finding
from node.protocol.run import Thresholds
from node.protocol.tasks import Check
from sim.cheats.confessions import confess


class _FixedFinding(Compute):
    finding: Finding

    def validate(
        self, folder: Path, work: list[Check], thresholds: Thresholds
    ) -> list[list[Finding]]:
        confess([(each.step, each.slot) for check in work for each in check.assignments])
        return [[self.finding] * len(check.assignments) for check in work]


class BlindApproval(_FixedFinding):
    """Approves everything, and runs no model."""

    finding = Finding("accepted")


class FalseAccusation(_FixedFinding):
    """Calls everything fraud."""

    finding = Finding("fraud", "sampling", "worst margin 9, limit 0.5")
