"""The conformance check, by which a node learns that its copy of a plug-in is not the owner's.

The owner runs made-up cases in two processes, and records those on which they agree. That suite
lies in the index of a source's tasks, which the signed run pins. Before it works, a node compares
its code and its results with the suite. Only the `CaseRunner` differs between a reward function
(`cases.py`) and an environment (`node.environments.cases`).
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Generic, TypeVar

from node.errors import UserError
from node.protocol.tasks import ConformanceSuite
from node.rewards.imports import version_of
from node.runtime.child import ChildFailed

Case = TypeVar("Case")


@dataclass(frozen=True)
class CaseResult(Generic[Case]):
    """A case with the results that one process gave, or else with the `failure` that it met."""

    case: Case
    failure: str = ""


class CaseRunner(ABC, Generic[Case]):
    """A process that has loaded a plug-in, and how a case is run in it."""

    #: For messages, such as "the reward mine".
    subject: str
    #: How often a node may run a case in order to get the owner's results.
    tries = 1

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def imports(self) -> ConformanceSuite:
        """The modules and the packages that the plug-in uses."""

    @abstractmethod
    def digests(self, modules: Collection[str]) -> dict[str, tuple[str, str]]:
        """The path and the digest of each of these modules that is there."""

    @abstractmethod
    def run(self, cases: Sequence[Case]) -> Iterator[CaseResult[Case]]:
        """An attempt at each case, in their order."""

    @abstractmethod
    def difference(self, one: Case, other: Case) -> str | None:
        """How two results of the same case differ, if they do."""

    @abstractmethod
    def describe(self, case: Case) -> str:
        """For the end of a message, such as "on the row ..."."""


@dataclass(frozen=True)
class Recording(Generic[Case]):
    """What the owner's two processes made of some cases. Each case is counted once."""

    imports: ConformanceSuite
    #: With their results.
    agreed: list[Case]
    differences: list[str]
    #: By the number of the case.
    failures: dict[int, str]


def record_cases(
    first: CaseRunner[Case], second: CaseRunner[Case], cases: Sequence[Case]
) -> Recording[Case]:
    """The owner's step. It closes both runners, and only one has the plug-in loaded at a time."""
    with closing(second):
        with closing(first):
            try:
                imports = first.imports()
            except ChildFailed as error:
                raise UserError(f"cannot load {first.subject}: {error}") from error
            attempts = list(first.run(cases))
        repeats = list(second.run(cases))
    recording = Recording[Case](imports, [], [], {})
    for number, (attempt, repeat) in enumerate(zip(attempts, repeats, strict=True)):
        where = first.describe(attempt.case)
        if failure := attempt.failure or repeat.failure:
            recording.failures[number] = f"{failure}, {where}"
        elif difference := first.difference(attempt.case, repeat.case):
            recording.differences.append(f"{difference}, {where}")
        else:
            recording.agreed.append(attempt.case)
    return recording


def check_conformance(
    runner: CaseRunner[Case], suite: ConformanceSuite, cases: Sequence[Case]
) -> None:
    """A node's step. It closes the runner, and raises `UserError` with what to put right."""
    with closing(runner):
        problem = next(_differences_in_code(runner, suite), None)
        problem = problem or _difference_in_results(runner, cases)
    if problem:
        raise UserError(f"declining the work, since {runner.subject} differs: {problem}")


def _differences_in_code(runner: CaseRunner[Case], suite: ConformanceSuite) -> Iterator[str]:
    for package, version in suite.packages.items():
        installed = version_of(package)
        if installed != version:
            yield f"the owner has {package}=={version}, and this node {installed or 'none'}"
    try:
        found = runner.digests(list(suite.modules))
    except ChildFailed as error:
        yield f"it cannot be loaded: {error}"
        return
    for name, digest in suite.modules.items():
        path, own = found.get(name, (f"{name.replace('.', '/')}.py", None))
        if own != digest:
            state = "is not the owner's copy" if own else "is missing"
            yield f"{path} {state}; ask for the one with SHA-256 {digest[:12]}..."


def _difference_in_results(runner: CaseRunner[Case], cases: Sequence[Case]) -> str | None:
    for _ in range(runner.tries - 1):
        cases = [case for case, _ in _mismatches(runner, cases)]
    return next((problem for _, problem in _mismatches(runner, cases)), None)


def _mismatches(runner: CaseRunner[Case], cases: Sequence[Case]) -> Iterator[tuple[Case, str]]:
    for case, attempt in zip(cases, runner.run(cases), strict=True):
        where = runner.describe(case)
        if attempt.failure:
            yield case, f"it fails on one of the owner's cases: {attempt.failure}, {where}"
        elif difference := runner.difference(attempt.case, case):
            advice = "compare the files that it reads"
            yield case, f"here and for the owner, {difference}, {where}; {advice}"
