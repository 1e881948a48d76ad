"""The checks that a validator runs on a group. Each has a name, which shows in the finding.

    assignment   the prompt is the one that the slot's draw gives
    termination  each turn ends at its first stop token or stop string, or at a limit on its length
    toploc       the proofs match the hidden states of this policy
    sampling     each token is the one that the sample's seed draws
    reward       each reward is the grader's
    environment  a replay gives an episode's observations and reward; see `node.environments.replay`

`node.proof.rollouts` has checked the schema, the bounds and that groups are whole before these.
`toploc` and `sampling` share one prefill. Neither is enough alone: anyone can prefill a planted
answer and prove it, and a close copy of the policy draws mostly the same tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import torch

from node.proof.logprobs import pack_logprobs
from node.proof.polynomial import Distance, is_well_formed
from node.proof.rollouts import Completion, Group
from node.proof.stop_strings import Spell, StopStrings
from node.protocol.findings import Check, Finding
from node.protocol.run import Sampling, rewards_agree
from node.protocol.tasks import Assignment
from node.protocol.thresholds import Statistics

AssignedGroup = tuple[Assignment, Group]


@dataclass
class Measurement:
    """What a prefill measured of one group.

    It has distances if there were proofs, and witnesses if they are due.
    """

    margins: list[torch.Tensor] = field(default_factory=list)
    distances: list[Distance] = field(default_factory=list)
    witnesses: dict[int, bytes] = field(default_factory=dict)
    #: By sample, the probability of each token.
    probabilities: dict[int, torch.Tensor] = field(default_factory=dict)

    @property
    def logprobs(self) -> bytes:
        whole = torch.cat([each for _, each in sorted(self.probabilities.items())])
        return pack_logprobs(whole.log().numpy())

    @property
    def statistics(self) -> Statistics:
        margins = torch.cat(self.margins)
        errors = [each.mantissa_mean for each in self.distances] or [0.0]
        return Statistics(
            exponent_mismatches=max((d.exponent_mismatches for d in self.distances), default=0),
            worst_mantissa=max(errors),
            mean_mantissa=fmean(errors),
            worst_margin=float(margins.max()),
            mean_margin=float(margins.mean()),
        )


def check_form(
    assignment: Assignment, group: Group, sampling: Sampling, spell: Spell
) -> Finding | None:
    """The checks that need no model. Rounding cannot explain a failure of these."""
    if not assignment.task.may_become(group.prompt, spell):
        return Finding("fraud", Check.ASSIGNMENT, "the prompt is not the assigned one")
    stop_strings = StopStrings(sampling.stop_strings, spell) if sampling.stop_strings else None
    for sample, completion in enumerate(group.completions):
        if (completion.outcome is None) == bool(assignment.task.episode):
            return Finding("fraud", Check.ASSIGNMENT, f"sample {sample} is of another kind of task")
        if fault := _fault_of_turns(completion, sampling, stop_strings):
            return Finding("fraud", Check.TERMINATION, f"sample {sample} {fault}")
        if not all(map(is_well_formed, completion.proofs)):
            return Finding("fraud", Check.TOPLOC, f"sample {sample} has an impossible modulus")
    return None


def _fault_of_turns(
    completion: Completion, sampling: Sampling, stop_strings: StopStrings | None
) -> str | None:
    if len(completion.observations) >= sampling.turns:
        return "has too many turns"
    room = sampling.max_tokens
    for reply, observed in completion.turns():
        most = min(room, sampling.turn_tokens) if completion.outcome else room
        if any(map(sampling.stops_at, reply[:-1])):
            return "goes on past a stop token"
        end = stop_strings.end_of(reply) if stop_strings else None
        if end and end < len(reply):
            return "goes on past a stop string"
        if len(reply) > most:
            return "has a turn that is too long"
        if len(reply) < most and not (end or sampling.stops_at(reply[-1])):
            return "ends early"
        room -= len(reply) + len(observed or ())
    return None


def check_endings(group: Group, measured: Measurement, sampling: Sampling) -> Finding | None:
    """The paper's floor on the probability of EOS. Honest samples fail it too, so it only drops."""
    for sample, completion in enumerate(group.completions):
        chance = float(measured.probabilities[sample][-1])
        if completion.tokens[-1] in sampling.stop and chance < sampling.eos_floor:
            detail = f"sample {sample} ends with probability {chance:.2g}"
            return Finding("inconclusive", Check.TERMINATION, detail)
    return None


def check_rewards(
    group: Group, regraded: Sequence[float | None], repeatable: bool = True
) -> Finding | None:
    """Holds the claimed rewards against a regrading.

    None in `regraded` is an answer that ran out of time. A worker's shows as a reward of 0. Where
    honest graders may differ, too high a reward is marginal, under the name `regrading`.
    """
    if len(group.rewards) != len(regraded):
        return Finding("inconclusive", Check.REWARD, "only one of the two gradings gives any score")
    doubt = None
    for sample, (claimed, own) in enumerate(zip(group.rewards, regraded, strict=True)):
        if not rewards_agree(claimed, own or 0.0):
            found = "no result" if own is None else f"{own:g}"
            detail = f"sample {sample} claims {claimed:g}, regrading gives {found}"
            if own is not None and claimed > own and claimed:
                if repeatable:
                    return Finding("fraud", Check.REWARD, detail)
                return Finding("inconclusive", Check.REGRADING, detail)
            doubt = Finding("inconclusive", Check.REWARD, detail)
    return doubt
