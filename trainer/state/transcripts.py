"""A run's kept rollouts, as text."""

import json
import logging
from array import array
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from node.compute.grading import grading_tokenizer
from node.errors import UserError
from node.protocol.observations import turns_of, unpack_observations
from node.protocol.run import Recipe
from trainer.state.rollouts import VERSION, VERSION_KEY, RolloutFile, files_in

Rollout = dict[str, Any]

log = logging.getLogger(__name__)


class Transcripts:
    """Reads kept rollouts back as text.

    A prompt has its special tokens, and a completion is as the graders read it.
    """

    def __init__(self, folder: Path, description: Path, recipe: Recipe) -> None:
        self._folder = folder
        self._recipe = recipe
        self._tokenizer = grading_tokenizer(description, recipe.sampling)

    def files(self) -> list[RolloutFile]:
        return files_in(self._folder)

    def groups(self, files: list[RolloutFile], skipped: int = 0) -> Iterator[list[Rollout]]:
        """The groups in these files, less the first `skipped`."""
        for file in files:
            for _, rows in groupby(self._rows(file), lambda row: row["group"]):
                skipped -= 1
                if skipped < 0:
                    yield [self._as_text(file, row) for row in rows]

    def count(self, files: list[RolloutFile]) -> int:
        """Of the groups in these files."""
        return sum(len({row["group"] for row in self._rows(file, ["group"])}) for file in files)

    def _rows(
        self, file: RolloutFile, columns: list[str] | None = None
    ) -> Iterator[dict[str, Any]]:
        try:
            with pq.ParquetFile(file.path) as opened:
                if (opened.metadata.metadata or {}).get(VERSION_KEY) != VERSION:
                    raise UserError(f"{file.path} is from a newer release; upgrade this one")
                for batch in opened.iter_batches(64, columns=columns, use_threads=False):
                    yield from batch.to_pylist()
        except FileNotFoundError:
            pass  # A running trainer has made room.
        except (pa.ArrowException, OSError) as error:
            log.warning("left out %s, which is damaged: %s", file.path, error)

    def _as_text(self, file: RolloutFile, row: dict[str, Any]) -> Rollout:
        tokens = array("I", row["completion"])
        most = self._recipe.sampling.max_tokens
        vocabulary = self._recipe.model.vocabulary
        observations = unpack_observations(row.pop("observations"), len(tokens), most, vocabulary)
        turns = [
            {"speaker": speaker, "text": self._text(said, bool(observations))}
            for turn in turns_of(tokens, observations)
            for speaker, said in zip(("model", "environment"), turn, strict=True)
            if said is not None
        ]
        return {
            "step": file.step,
            **row,
            "prompt": self._text(tuple(array("I", row["prompt"])), has_specials=True),
            "completion": "".join(each["text"] for each in turns),
            "parts": json.loads(row["parts"]),
            "trained": file.fate == "trained",
            "tokens": len(tokens),
            "turns": turns if observations else [],
        }

    def _text(self, tokens: tuple[int, ...], has_specials: bool) -> str:
        return str(self._tokenizer.decode(list(tokens), skip_special_tokens=not has_specials))
