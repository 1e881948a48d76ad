"""A worker's engine as a rate, which the groups in its batch share equally."""

from dataclasses import dataclass
from typing import Generic, TypeVar

from node.proof.rollouts import Group
from sim.virtual.spec import PoolPlan, Workers

T = TypeVar("T")

# As in `node.engines.torch.engine`, which cannot be imported without torch.
_GPU_SAMPLES, _CPU_SAMPLES, _CPU_TOKENS = 512, 64, 1 << 12


def groups_at_once(plan: PoolPlan, machine: Workers) -> int:
    sampling, work = plan.sampling, plan.work
    most = _GPU_SAMPLES if machine.gpu else _CPU_SAMPLES
    each = work.mean_tokens + work.prompt_tokens / sampling.group_size
    fitting = int(machine.cache_tokens / each)
    samples = min(max(most, _CPU_TOKENS // sampling.max_tokens), _GPU_SAMPLES, fitting)
    return max(1, samples // sampling.group_size)


@dataclass
class _Request(Generic[T]):
    ticket: T
    group: Group
    left: float


class VirtualEngine(Generic[T]):
    """It decodes the first `capacity` groups that it has, and the others wait for their turn."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._requests: list[_Request[T]] = []

    def add(self, ticket: T, group: Group) -> None:
        self._requests.append(_Request(ticket, group, group.token_count))

    @property
    def tokens_to_next_end(self) -> float:
        running = self._requests[: self._capacity]
        return len(running) * min(each.left for each in running)

    def advance(self, share: float) -> list[tuple[T, Group]]:
        """Makes this share of `tokens_to_next_end`. Returns the groups that have ended."""
        running = self._requests[: self._capacity]
        made = share * min(each.left for each in running)
        for each in running:
            each.left -= made
        self._requests = [each for each in self._requests if each.left > 0]
        return [(each.ticket, each.group) for each in running if each.left <= 0]
