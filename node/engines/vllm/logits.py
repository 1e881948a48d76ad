"""The seeded draws and the proofs, for an engine that is another's and decodes greedily.

One call both records the hidden states and makes the draws, so the two cannot disagree on a
position. It raises the drawn token's logit to infinity, and the engine picks that.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from node.proof.logprobs import pack_logprobs
from node.proof.recorder import Recorder
from node.proof.sampling import draw_tokens
from node.protocol.run import Sampling

_LOGITS_AT_ONCE = 1 << 24
#: The bytes that the draws take, which the engine does not know of: six copies in fp32.
DRAW_MEMORY = 24 * _LOGITS_AT_ONCE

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
    is_trusted: bool = False


class SeededLogitsProcessor:
    """Makes the seeded draws in an engine's logits, and records the states for the proofs.

    Where a model is split, every part draws alike, and only one needs to prove.
    """

    def __init__(self, proves: bool = True) -> None:
        self._samples: dict[str, SeededSequence] = {}
        self._recorder = Recorder() if proves else None
        #: By a trusted sample's number and position: a step's log-probabilities, and which is its.
        self._logprobs: defaultdict[int, dict[int, tuple[torch.Tensor, int]]] = defaultdict(dict)

    def add(
        self, samples: Mapping[str, SeededSequence], sampling: Sampling, earlier: Sequence[str] = ()
    ) -> None:
        """Takes these samples in hand.

        `earlier` are the names that these samples had in their last turn.
        """
        for name in earlier:
            del self._samples[name]
        self._samples |= samples
        self._sampling = sampling

    def finish(self, lengths: Mapping[str, int]) -> list[tuple[list[bytes], bytes]]:
        """The proofs and the log-probabilities of these samples, given how long they came to be.

        Each has one or the other.
        """
        ended = [(self._samples.pop(name), length) for name, length in lengths.items()]
        proved = {each.number: length for each, length in ended if not each.is_trusted}
        proofs = self._recorder.finish(proved) if self._recorder else {}
        return [
            (proofs.get(each.number, []), self._take_logprobs(each, length))
            for each, length in ended
        ]

    def step(self, rows: Sequence[Row], hidden: torch.Tensor, logits: torch.Tensor) -> None:
        """Draws for one step. It never waits for the device, so the engine can prepare its next."""
        draws = []
        for index, row in enumerate(rows):
            # An engine that schedules ahead may still decode a sample that has been finished.
            if row and (sample := self._samples.get(row[0])):
                draws.append((index, row[1] - sample.given, sample))
        if not draws:
            return
        draws.sort(key=lambda draw: draw[2].is_trusted)
        # A copy from memory that is not pinned would wait.
        table = [(index, sample.seed, position) for index, position, sample in draws]
        pinned = torch.tensor(table, pin_memory=logits.is_cuda)
        indices, seeds, positions = pinned.to(logits.device, non_blocking=logits.is_cuda).T
        proved = [(sample.number, at) for _, at, sample in draws if not sample.is_trusted]
        if self._recorder and proved:
            self._recorder.add(proved, hidden[indices[: len(proved)]])
        parts = [
            draw_tokens(logits[indices[part]], self._sampling, seeds[part], positions[part])
            for part in _slices(len(draws), logits.shape[1])
        ]
        tokens, logprobs = map(torch.cat, zip(*parts, strict=True))
        # So would assigning a Python number, which is copied to the device.
        logits[indices, tokens] = logits.new_full((), torch.inf)
        if len(proved) < len(draws):
            logprobs = logprobs.to("cpu", non_blocking=logits.is_cuda)
            for place, (_, position, sample) in enumerate(draws[len(proved) :], len(proved)):
                self._logprobs[sample.number][position] = (logprobs, place)

    def _take_logprobs(self, sample: SeededSequence, length: int) -> bytes:
        steps = self._logprobs.pop(sample.number, {})
        if not sample.is_trusted:
            return b""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()  # The last of them may still be on their way.
        values = [
            of_step.numpy()[place] for of_step, place in map(steps.__getitem__, range(length))
        ]
        if not all(map(math.isfinite, values)):
            raise FloatingPointError("the model's logits are not finite")
        return pack_logprobs(values)


def _slices(rows: int, vocabulary: int) -> list[slice]:
    size = max(1, _LOGITS_AT_ONCE // vocabulary)
    return [slice(start, start + size) for start in range(0, rows, size)]
