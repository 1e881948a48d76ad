"""A machine's compute process and its downloads, as rates. The real roles call these."""

import asyncio
import random
from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from node.engines.batch_size import most_samples
from node.errors import Unavailable
from node.proof.rollouts import Group
from node.protocol.findings import Finding
from node.protocol.tasks import Assignment, GroupFile
from node.protocol.thresholds import Thresholds
from node.runtime.concurrency import loop_time
from sim.virtual.device import Device
from sim.virtual.groups import PlannedFiles, PlannedGroup, draw_group, honest_finding
from sim.virtual.loop import spend
from sim.virtual.oracle import Oracle
from sim.virtual.spec import Friends, PoolPlan, Workers

# An engine takes in new groups this often while the learner trains on one batch.
_TURNS_A_BATCH = 20


@dataclass
class _Decoding:
    ticket: int
    group: Group
    tokens_left: float


class VirtualGenerator:
    """An engine as a rate, which the groups in its batch share. The others wait for their turn."""

    def __init__(self, plan: PoolPlan, device: Device, rng: random.Random, oracle: Oracle) -> None:
        self._plan = plan
        self._device = device
        self._rng = rng
        self._oracle = oracle
        self._capacity = _groups_at_once(plan, cast(Workers, device.rates))
        self._decoding: list[_Decoding] = []
        self._manifest = ""
        seconds = plan.least_seconds if device.is_shared else plan.batch_seconds
        self._turn_seconds = seconds / _TURNS_A_BATCH

    def load(self, folder: Path) -> int:
        self._decoding = []
        self._manifest = folder.name
        self._device.run_generating(self._device.load(folder))
        return self._capacity

    def advance(self, entering: Sequence[Mapping[int, Assignment]]) -> dict[int, Group] | None:
        """Decode until a group ends, or for one turn."""
        device = self._device
        speed = device.speed(device.rates.tokens_per_second)
        for lease in entering:
            for ticket, assignment in lease.items():
                group = draw_group(self._plan, self._rng, assignment, self._manifest, device.flaw())
                self._oracle.generated_tokens += group.token_count
                self._decoding.append(_Decoding(ticket, group, group.token_count))
        batch = self._decoding[: self._capacity]
        in_a_turn = speed * self._turn_seconds / len(batch)
        tokens = min(max(1.0, in_a_turn), *(each.tokens_left for each in batch))
        device.run_generating(len(batch) * tokens / speed)
        for each in batch:
            each.tokens_left -= tokens
        self._decoding = [each for each in self._decoding if each.tokens_left > 0]
        device.cached_tokens = sum(e.group.token_count - e.tokens_left for e in self._decoding)
        return {each.ticket: each.group for each in batch if each.tokens_left <= 0}


class HoardingGenerator(VirtualGenerator):
    """Works for a while. From then on its worker takes leases, and fills none."""

    def advance(self, entering: Sequence[Mapping[int, Assignment]]) -> dict[int, Group] | None:
        patience = 2 * self._plan.batch_seconds
        if loop_time() < patience:
            return super().advance(entering)
        spend(self._rng.uniform(1, patience))
        return None


class VirtualChecker:
    """A prefill as a rate. It finds what each group says of itself, unless it lies."""

    def __init__(self, device: Device, files: PlannedFiles) -> None:
        self._device = device
        self._files = files

    def validate(
        self, folder: Path, files: list[GroupFile], thresholds: Thresholds
    ) -> list[list[Finding]]:
        device, rates = self._device, self._device.rates
        rate = rates.checks_per_second if isinstance(rates, Friends) else rates.tokens_per_second
        read = [self._files.read(f.parquet, [each.slot for each in f.assignments]) for f in files]
        tokens = sum(len(each.prompt) + each.token_count for groups in read for each in groups)
        device.run_urgent(tokens / device.speed(rate) + device.load(folder))
        return [
            [
                device.flaw() or honest_finding(cast(PlannedGroup, group), assignment, folder.name)
                for group, assignment in zip(groups, file.assignments, strict=True)
            ]
            for groups, file in zip(read, files, strict=True)
        ]


class VirtualCheckpoints:
    """Every machine has the first policy, and has each delta `download_seconds` after it is out.

    `published` gives that time for the policies in the owner's chain, by their manifests.
    """

    def __init__(self, published: Mapping[str, float], download_seconds: float) -> None:
        self._published = published
        self._download_seconds = download_seconds
        self._whole: set[str] = set()

    def whole(self) -> Collection[str]:
        return self._whole

    @asynccontextmanager
    async def use(self, digest: str) -> AsyncIterator[Path]:
        if digest not in self._whole:
            if digest not in self._published:
                raise Unavailable("no peer has that policy any more")
            if published := self._published[digest]:
                await asyncio.sleep(published + self._download_seconds - loop_time())
            self._whole.add(digest)
        yield Path(digest)

    async def build_ahead(self, digest: str) -> None:
        """A delta arrives at the same time whether or not it is asked for."""


def _groups_at_once(plan: PoolPlan, machine: Workers) -> int:
    sampling, work = plan.sampling, plan.work
    tokens_a_sample = work.mean_tokens + work.prompt_tokens / sampling.group_size
    fitting = int(machine.cache_tokens / tokens_a_sample)
    samples = min(most_samples(not machine.gpu, sampling.max_tokens), fitting)
    return max(1, samples // sampling.group_size)
