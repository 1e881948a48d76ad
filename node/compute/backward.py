"""The gradient of some weighted samples, in passes that fit. The owner and its friends run this."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import torch

from node.engines.threads import leave_busy_cores_alone
from node.model.loading import is_out_of_memory, knows_attention
from node.model.logprobs import LogprobModel
from node.model.loss import Logprobs, token_terms
from node.model.loss_scaling import LossScaling
from node.model.memory.footprint import enough_tokens
from node.model.prefill import Pack, Sample, pack
from node.proof.logprobs import unpack_logprobs
from node.protocol.gradients import SUMS, LossSettings, WeightedSample

T = TypeVar("T")

#: Gives the log-probability of each token of a pack, under other weights than those that learn.
Scorer = Callable[[Pack], torch.Tensor]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Packed:
    """Some samples, and the packs in which they go through the model."""

    samples: Sequence[WeightedSample]
    packs: list[Pack]

    @staticmethod
    def of(samples: Sequence[WeightedSample], limit: int, device: torch.device) -> "Packed":
        """With packs of at most `limit` tokens. A sample's number does not depend on that."""
        return Packed(samples, [*pack([*map(sequence_of, samples)], limit, enough_tokens(device))])


class Accumulated(NamedTuple):
    """The `SUMS` of some samples, and the log-probabilities of the first of their packs."""

    sums: torch.Tensor
    packed: Packed
    first_logprobs: torch.Tensor


def sequence_of(sample: WeightedSample) -> Sample:
    return Sample(sample.prompt, sample.tokens, sample.observations)


class Backward:
    """Gives the weights of `policy` their gradients. A pass has at most `limit` tokens.

    `make_room` has the caches of the process give way, and says whether any did.
    """

    def __init__(
        self,
        policy: LogprobModel,
        reference: Scorer | None,
        loss: LossSettings,
        limit: int,
        make_room: Callable[[float], bool],
        ranks: int = 1,
    ) -> None:
        # A limit of 0 gives each sequence a pass of its own.
        self.limit = self.usual_limit = limit if knows_attention(policy.model) else 0
        self._policy = policy
        self._weights = [*policy.weights().values()]
        self._reference = reference
        self._loss = loss
        self._make_room = make_room
        self._ranks = ranks
        self._scaling = LossScaling(policy.model.dtype)
        #: The tokens of the latest pass.
        self._pass_size = 0

    def accumulate(self, packing: Callable[[int], Packed], old: Scorer | None) -> Accumulated:
        """`packing` gives the samples in packs of a limit. With no `old`, every ratio is 1.

        The weights must have no gradients yet.
        """
        return self.in_smaller_passes(lambda: self._accumulate(packing(self.limit), old))

    def in_smaller_passes(self, work: Callable[[], T]) -> T:
        """Repeats work that runs out of memory. A rank cannot, as the others wait in its pass."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                self.forget()
                if not is_out_of_memory(error) or self._ranks > 1:
                    raise
                has_more_room = self._make_room(math.inf)
                if not has_more_room and not 0 < self._pass_size <= self.limit:
                    raise  # The pass has only one sequence.
            if not has_more_room:
                self.limit = self._pass_size // 2
                log.warning("out of memory, so trying again with passes of %d tokens", self.limit)

    def try_larger_passes(self) -> None:
        """The memory that was lacking may be back."""
        self.limit = min(self.usual_limit, 2 * self.limit + 1)

    def passes(self, packed: Packed) -> Iterator[Pack]:
        for each in packed.packs:
            leave_busy_cores_alone()
            self._pass_size = each.size
            yield each

    def forget(self) -> None:
        for weight in self._weights:
            weight.grad = None

    def _accumulate(self, packed: Packed, old: Scorer | None) -> Accumulated:
        while True:
            scale = self._scaling.scale_for([each.weight for each in packed.samples])
            totals = torch.zeros(len(SUMS), device=self._weights[0].device)
            for index, each in enumerate(self.passes(packed)):
                sums, new = self._backward(each, packed.samples, old, scale)
                totals += sums
                if not index:
                    first = new
            if self._scaling.unscale(self._weights, scale):
                return Accumulated(totals, packed, first)
            self.forget()

    def _backward(
        self, pack: Pack, samples: Sequence[WeightedSample], old: Scorer | None, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """One pass. Returns its `SUMS`, and its log-probabilities."""
        device = self._weights[0].device
        with torch.no_grad():
            reference = self._reference(pack) if self._reference else None
            before = old(pack) if old else None
        with self._policy.learning():
            new, entropy = self._policy(pack)
            logs = Logprobs(
                new=new,
                old=new.detach() if before is None else before,
                reference=new.detach() if reference is None else reference,
                sampler=torch.cat([_sampler_logprobs(samples[n]) for n in pack.numbers]).to(device),
                lengths=pack.lengths,
            )
            advantage = pack.spread([each.advantage for each in samples], torch.float32, device)
            terms = token_terms(logs, entropy, advantage, self._loss)
            weights = pack.spread([each.weight for each in samples], torch.float32, device)
            # FSDP averages the gradients over the ranks, and the weights have done that already.
            ((terms.loss * weights).sum() * self._ranks * scale).backward()
        metrics = torch.stack((terms.loss, terms.kl, entropy, terms.clipped)).detach()
        gaps = (logs.old - logs.sampler).abs()
        counts = torch.stack((gaps.nansum(), (~gaps.isnan()).sum(), (weights > 0).sum()))
        return torch.cat(((metrics * weights).sum(1), counts)), new.detach()


def _sampler_logprobs(sample: WeightedSample) -> torch.Tensor:
    if sample.logprobs:
        return torch.from_numpy(unpack_logprobs(sample.logprobs))
    return torch.full((len(sample.tokens),), torch.nan)
