"""From files of groups to a finding for each group, by the checks of `node.proof.checks`."""

from collections.abc import Callable, Container, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from node.compute.grading import reported_rewards
from node.compute.policy import LoadedPolicy
from node.engines.replay import measure
from node.environments.processes import EnvHosts
from node.environments.replay import check_episodes
from node.environments.runner import EpisodeRunner
from node.errors import Refused
from node.proof import checks
from node.proof.no_fault import check_of_failures
from node.proof.rollouts import Group, read_groups
from node.proof.thresholds import judge
from node.protocol.fields import MAX_SENTENCE
from node.protocol.findings import Check, Finding
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, GroupFile
from node.protocol.thresholds import Thresholds
from node.rewards.grading import Graders, is_repeatable
from node.rewards.rewards import Rewards
from node.rewards.scores import RewardFailed, as_sentence
from node.runtime.child import ChildFailed
from node.runtime.watchdog import patiently

# An environment mostly waits, for a sandbox or a service.
_REPLAYS_AT_ONCE = 16
# Enough for the conclusions where nothing is graded.
_MOMENT_SECONDS = 0.02
_GRAVEST_FIRST = {"fraud": 0, "inconclusive": 1, "accepted": 2}


class Checker:
    """The part of a compute process that checks groups. It runs on torch, whatever generates."""

    def __init__(self, policy: LoadedPolicy, graders: Graders) -> None:
        self._recipe = policy.recipe
        self._policy = policy
        self._rewards = Rewards(graders)
        self._env_hosts = EnvHosts(graders.capabilities)
        self._thread = ThreadPoolExecutor(1)
        self._concluding: Future[list[list[Finding]]] | None = None

    def validate(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds
    ) -> list[list[Finding]]:
        """For each file, a finding for each of its groups."""
        return self._measure_files(folder, files, thresholds)()

    def begin(self, folder: Path, files: list[GroupFile], thresholds: Thresholds) -> None:
        """As `validate`, for a device that has other work. It is free while graders run."""
        self._concluding = self._thread.submit(self._measure_files(folder, files, thresholds))

    def findings(self) -> list[list[Finding]] | None:
        """Of the files that `begin` was last given. None while they are not yet known."""
        if self._concluding is None:
            raise ChildFailed("the compute process has been restarted")
        done, _ = wait([self._concluding], _MOMENT_SECONDS)
        return self._concluding.result() if done else None

    def judge(
        self,
        folder: Path,
        assigned: Sequence[checks.AssignedGroup],
        thresholds: Thresholds,
        sampling: Sampling,
        witnessed: Container[int] = (),
    ) -> list[Finding]:
        """A finding for each group. Those at the places `witnessed` get witnesses, if they can."""
        return self._measure(folder, assigned, thresholds, sampling, witnessed)()

    def _measure_files(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds
    ) -> Callable[[], list[list[Finding]]]:
        assigned: list[checks.AssignedGroup] = []
        witnessed: set[int] = set()
        unread: dict[int, Finding] = {}
        for number, file in enumerate(files):
            slots = [assignment.slot for assignment in file.assignments]
            try:
                groups = read_groups(file.parquet, slots, self._recipe, file.has_proofs)
                if file.wants_witnesses or not file.has_proofs:
                    witnessed.update(range(len(assigned), len(assigned) + len(groups)))
                assigned += zip(file.assignments, groups, strict=True)
            except Refused as refusal:
                unread[number] = Finding(
                    "inconclusive", Check.UNREADABLE, str(refusal)[:MAX_SENTENCE]
                )
        conclude = self._measure(folder, assigned, thresholds, self._recipe.sampling, witnessed)

        def by_file() -> list[list[Finding]]:
            findings = iter(conclude())
            return [
                [unread.get(number) or next(findings) for _ in file.assignments]
                for number, file in enumerate(files)
            ]

        return by_file

    def _measure(
        self,
        folder: Path,
        assigned: Sequence[checks.AssignedGroup],
        thresholds: Thresholds,
        sampling: Sampling,
        witnessed: Container[int],
    ) -> Callable[[], list[Finding]]:
        """Makes the cheap checks, and prefills the groups that pass them.

        Returns the rest of the work, which runs graders and environments, and needs no model.
        """
        model = self._policy.model(folder)
        spell = self._policy.chat_codec(sampling).spelled
        failures = [
            Finding("inconclusive", check_of_failures(sampling), group.failure)
            if group.failure
            else checks.check_form(assignment, group, sampling, spell)
            for assignment, group in assigned
        ]
        sound = [place for place, failure in enumerate(failures) if not failure]
        due = {number for number, place in enumerate(sound) if place in witnessed}
        pairs = [assigned[place] for place in sound]
        measurements = measure(model, pairs, sampling.temperature, due, sampling.candidates)
        numeric = [
            judge(measured.statistics, group.token_count, thresholds)
            for measured, (_, group) in zip(measurements, pairs, strict=True)
        ]

        def conclude() -> list[Finding]:
            replayed = self._replay(pairs, numeric, sampling)
            concluded = (
                self._conclude(*pair, measurements[n], numeric[n], replayed[n], sampling)
                for n, pair in enumerate(pairs)
            )
            return [failure or next(concluded) for failure in failures]

        return conclude

    def _replay(
        self, pairs: Sequence[checks.AssignedGroup], numeric: Sequence[Finding], sampling: Sampling
    ) -> list[Finding | None]:
        """No environment is given replies whose draws have not passed."""
        chat_codec = self._policy.chat_codec(sampling)
        longest = self._recipe.longest_prompt

        def replay(pair: checks.AssignedGroup, finding: Finding) -> Finding | None:
            assignment, group = pair
            if not assignment.task.episode or finding.judgement != "accepted":
                return None
            new_runner = partial(EpisodeRunner, assignment, self._env_hosts, chat_codec, longest)
            return check_episodes(group, new_runner, chat_codec.spelled)

        with patiently(), ThreadPoolExecutor(_REPLAYS_AT_ONCE) as threads:
            map_over = threads.map if sampling.max_turns else map
            return list(map_over(replay, pairs, numeric))

    def _conclude(
        self,
        assignment: Assignment,
        group: Group,
        measured: checks.Measurement,
        numeric: Finding,
        replayed: Finding | None,
        sampling: Sampling,
    ) -> Finding:
        finding = numeric
        if numeric.judgement != "fraud":
            rewards = replayed or self._check_rewards(assignment, group)
            found = [numeric, rewards, checks.check_endings(group, measured, sampling)]
            # A marginal statistic must not hide behind a lesser doubt: it counts against the key.
            finding = min(
                filter(None, found), key=lambda f: (_GRAVEST_FIRST[f.judgement], not f.is_marginal)
            )
        witnesses = tuple(witness for _, witness in sorted(measured.witnesses.items()))
        logprobs = measured.logprobs if finding.judgement == "accepted" else b""
        return replace(
            finding, statistics=numeric.statistics, witnesses=witnesses, logprobs=logprobs
        )

    def _check_rewards(self, assignment: Assignment, group: Group) -> Finding | None:
        tokenizer = self._policy.tokenizer
        marks = self._recipe.sampling.thinking_marks
        try:
            regraded = reported_rewards(
                self._rewards, tokenizer, marks, assignment, group.completions
            )
        except RewardFailed as error:
            return Finding("inconclusive", Check.GRADING_FAILED, as_sentence(error))
        finding = checks.check_rewards(group, regraded, is_repeatable(assignment.grader))
        if finding and assignment.task.episode:
            return Finding("inconclusive", Check.ENVIRONMENT, finding.detail)
        return finding
