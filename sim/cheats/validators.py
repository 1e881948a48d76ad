"""Dishonest validators."""

from pathlib import Path

from node.compute.checker import Checker
from node.protocol.findings import Check, Finding
from node.protocol.tasks import GroupFile
from node.protocol.thresholds import Thresholds
from sim.cheats.confessions import confess
from sim.cheats.practice import is_practice


class NoSelfTest(Checker):
    """A cheating worker's. It finds nothing, so the node never declines its own work."""

    def validate(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds
    ) -> list[list[Finding]]:
        return [[] for _ in files]


class _FixedFinding(Checker):
    """Gives every group the same `finding`, except in practice."""

    finding: Finding

    def validate(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds
    ) -> list[list[Finding]]:
        if is_practice():
            return super().validate(folder, files, thresholds)
        confess(each for file in files for each in file.assignments)
        return [[self.finding] * len(file.assignments) for file in files]


class BlindApproval(_FixedFinding):
    """Approves everything, and runs no model."""

    finding = Finding("accepted")


class FalseAccusation(_FixedFinding):
    """Calls everything fraud."""

    finding = Finding("fraud", Check.SAMPLING, "worst margin 9, limit 0.5")


VALIDATORS: dict[str, type[Checker]] = {
    "blind-approval": BlindApproval,
    "false-accusation": FalseAccusation,
}
