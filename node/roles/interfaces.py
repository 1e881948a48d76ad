"""What the roles need of their node. The simulator has its own of each."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from node.protocol.findings import Finding
from node.protocol.gradients import GradientJob, WeightedSample
from node.protocol.tasks import Assignment, GroupFile
from node.protocol.thresholds import Thresholds
from node.runtime.status import Activity

if TYPE_CHECKING:
    from node.model.gradient import Gradient, Vector
    from node.proof.rollouts import Group


class PolicyFolders(Protocol):
    """Gives a policy's folder by its manifest. See `node.transfer.checkpoints.Checkpoints`."""

    def whole(self) -> Collection[str]: ...

    def use(self, digest: str, /) -> AbstractAsyncContextManager[Path]: ...

    async def build_ahead(self, digest: str, /) -> None: ...


class GroupMaker(Protocol):
    """Its methods block. See `node.compute.generator.Generator`."""

    def load(self, folder: Path, /) -> int: ...

    def advance(
        self, entering: Sequence[Mapping[int, Assignment]], /
    ) -> dict[int, "Group"] | None: ...


class GroupChecker(Protocol):
    """Its method blocks. See `node.compute.checker.Checker`."""

    def validate(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds, /
    ) -> list[list[Finding]]: ...


class GradientMaker(Protocol):
    """Its methods block. See `node.compute.gradients.Gradients`."""

    def begin(
        self,
        folder: Path,
        job: GradientJob,
        weights: "Vector | None",
        first_weights: "Vector | None",
        reference: "Vector | None",
        /,
    ) -> None: ...

    def add(self, samples: Sequence[WeightedSample], /) -> float: ...

    def take(self) -> "Gradient": ...


class ActivityLine(Protocol):
    """Where a role says what it is doing. See `node.runtime.status.Status`."""

    def doing(self, activity: Activity, /) -> None: ...
