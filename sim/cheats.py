"""Dishonest compute. All else about a cheating node is the production daemon."""

import torch

from node.compute import Compute
from node.engines.prefill import prefill
from node.proof.rollouts import Completion, Group
from node.proof.toploc import build_proofs
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment


class PlantedAnswer(Compute):
    """Writes the right answer over every other sample, and proves it with a true prefill.

    Its proofs, endings and rewards are all valid, and its groups have signal. Only the replay of
    the draws can tell.
    """

    def make_groups(self, assignments: list[Assignment], sampling: Sampling) -> list[Group]:
        groups = []
        honest = super().make_groups(assignments, sampling)
        for assignment, group in zip(assignments, honest, strict=True):
            completions = list(group.completions)
            planted = self.prove(group.prompt, self._answer(assignment, sampling))
            completions[::2] = [planted] * len(completions[::2])
            groups.append(self.graded(assignment, completions))
        return groups

    @torch.inference_mode()
    def prove(self, prompt: tuple[int, ...], tokens: tuple[int, ...]) -> Completion:
        (part,) = prefill(self.engine.model, [(prompt, tokens)])
        return Completion(tokens, tuple(build_proofs(part.hidden[part.rows])))

    def _answer(self, assignment: Assignment, sampling: Sampling) -> tuple[int, ...]:
        def encode(text: str) -> list[int]:
            return list(self.tokenizer.encode(text, add_special_tokens=False).ids)

        ending = next(token for token in [*encode("."), *sampling.stop] if sampling.stops_at(token))
        return (*encode(assignment.task.answer), ending)[: sampling.max_tokens]
