"""What the torch engine asks of a model and its cache."""

from collections.abc import Sequence
from typing import Protocol

import torch


class Decoder(Protocol):
    """Holds some sequences, each in a row. Both methods return final hidden states, one a row."""

    def enter(self, sequences: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """Prefill these, as new rows after the last. Returns the states of the new rows alone."""

    def step(self, parents: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
        """Row i becomes what row `parents[i]` was, and one more token. `parents` never falls.

        A row that is named twice forks, and one that is not named is dropped.
        """
