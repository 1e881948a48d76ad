"""The seeded draws and the proofs, for an engine that is another's and decodes greedily.

One call both records the hidden states and makes the draws, so the two cannot disagree on a
position. It raises the drawn token's logit to infinity, and the engine picks that.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from node.proof.recorder import Recorder
from node.proof.sampling import draw_tokens

_LOGITS_AT_ONCE = 1 << 24
#: The bytes that the draws take, which the engine does not know of: four copies in fp32.
DRAW_MEMORY = 16 * _LOGITS_AT_ONCE

#: A sample's name and its tokens so far, the prompt's included. None if the logits are not used.
Row = tuple[str, int] | None


@dataclass(frozen=True)
class SeededSequence:
    """A sample that is being drawn.

    `given` counts the tokens that the model did not draw: the prompt and any observations.
    """

    number: int
    seed: int
    given: int


class SeededLogitsProcessor:
    """Makes the seeded draws in an engine's logits, and records the states for the proofs.

    Where a model is split, every part draws alike, and only one needs to prove.
    """

    def __init__(self, proves: bool = True) -> None:
        self._samples: dict[str, SeededSequence] = {}
        self._temperature = 0.0
        self._recorder = Recorder() if proves else None

    def add(
        self, samples: Mapping[str, SeededSequence], temperature: float, earlier: Sequence[str] = ()
    ) -> None:
        """Takes these samples in hand.

        `earlier` are the names that these samples had in their last turn.
        """
        for name in earlier:
            del self._samples[name]
        self._samples |= samples
        self._temperature = temperature

    def finish(self, lengths: Mapping[str, int]) -> list[list[bytes]]:
        """The proofs of these samples, given how long their completions came to be."""
        ended = {self._samples.pop(name).number: length for name, length in lengths.items()}
        return list(self._recorder.finish(ended).values()) if self._recorder else []

    def step(self, rows: Sequence[Row], hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """Draws for one step. It never waits for the device, so the engine can prepare its next."""
        draws = []
        for index, row in enumerate(rows):
            # An engine that schedules ahead may still decode a sample that has been finished.
            if row is None:
                continue
            name, length = row
            if sample := self._samples.get(name):
                draws.append((index, sample.seed, length - sample.given, sample.number))
        if not draws:
            return
        # A copy from memory that is not pinned would wait.
        table = torch.tensor(draws, pin_memory=logits.is_cuda)
        indices, seeds, positions, _ = table.to(logits.device, non_blocking=logits.is_cuda).T
        if self._recorder:
            self._recorder.add([(number, at) for *_, at, number in draws], hidden[indices])
        if self._temperature:
            tokens = torch.cat(
                [
                    draw_tokens(
                        logits[indices[part]], self._temperature, seeds[part], positions[part]
                    )
                    for part in _slices(len(draws), logits.shape[1])
                ]
            )
            # So would assigning a Python number, which is copied to the device.
            logits[indices, tokens] = logits.new_full((), torch.inf)


def _slices(rows: int, vocabulary: int) -> list[slice]:
    size = max(1, _LOGITS_AT_ONCE // vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]
