"""A worker checks its first groups as a validator would, so that a bad engine costs no slash."""

import logging
from pathlib import Path

from node import commands
from node.compute.launch import Compute
from node.engines.choice import EngineChoice
from node.errors import GaveUp
from node.protocol.findings import Check, Finding
from node.protocol.tasks import GroupFile
from node.protocol.thresholds import Thresholds
from node.runtime.child import Child

# One marginal group can be chance. This many in a row, without an accepted one, are not.
_MARGINAL_LIMIT = 3

log = logging.getLogger(__name__)


class SelfTest:
    """A worker's check of its own groups, which it repeats until one file has `passed`."""

    def __init__(self, child: Child[Compute], engine: EngineChoice) -> None:
        self.passed = False
        self._child = child
        self._engine = engine
        self._marginal = 0

    def run(self, folder: Path, own: GroupFile, thresholds: Thresholds) -> None:
        """Raises `GaveUp` if this machine's work would fail."""
        if self._engine.tensor_parallel > 1:
            log.warning("no self-test: it needs the whole model on one device")
            self.passed = True
            return
        self._make_room()
        (findings,) = self._child.remote.checker.validate(folder, [own], thresholds)
        self._make_room()
        findings = [
            f for f in findings if f.check not in (Check.ENVIRONMENT_FAILED, Check.GRADING_FAILED)
        ]
        failures = [each for each in findings if _fails(each)]
        self._marginal += len(failures)
        self.passed = bool(findings) and 2 * len(failures) <= len(findings)
        fraud = [each for each in failures if each.judgement == "fraud"]
        if fraud or (not self.passed and self._marginal >= _MARGINAL_LIMIT):
            worst = (fraud or failures)[0]
            raise GaveUp(
                f"declining the work: this machine's own groups fail the run's checks ({worst}). "
                "Try another --engine, or show the owner what "
                f"`{commands.measure_machine()}` prints"
            )

    def _make_room(self) -> None:
        """vLLM claims nearly all of the GPU, and gives it back only by ending."""
        if self._engine.name == "vllm":
            self._child.restart()


def _fails(finding: Finding) -> bool:
    """In a mixture a broken engine is never slashed, but it would work for nothing."""
    is_marginal = finding.is_marginal and finding.check != Check.ENVIRONMENT
    return finding.judgement == "fraud" or is_marginal or finding.check == Check.ROUTING
