"""What runs inside each of vLLM's workers. This file alone knows the model runners' insides.

vLLM takes its V2 runner wherever it has Triton, as on a GPU, and otherwise the older V1.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from node.engines.vllm.logits import Row, SeededLogitsProcessor, SeededSequence
from node.model.loading import empty_model
from node.model.weights import merged_tensors
from node.protocol.run import Precision
from node.runtime.model_files import has_adapter
from node.runtime.watchdog import report_progress

#: The rows of the logits that are being computed.
Rows = Callable[[], list[Row]]


class Extension:
    """Our methods of vLLM's worker. vLLM mixes them into its class, so each name has a prefix."""

    device: torch.device
    model_runner: Any
    rank: int
    reload_weights: Callable[..., None]
    use_v2_model_runner: bool

    def intellect_install(self) -> None:
        processor = SeededLogitsProcessor(proves=self.rank == 0)
        self._intellect_processor = processor
        rows_of = _rows_of_v2 if self.use_v2_model_runner else _rows_of_v1
        rows = rows_of(self.model_runner)
        model = self.model_runner.get_model()
        stock = model.compute_logits

        def compute_logits(hidden: torch.Tensor) -> torch.Tensor | None:
            report_progress()
            logits: torch.Tensor | None = stock(hidden)
            if logits is not None:
                processor.step(rows(), hidden, logits)
            return logits

        model.compute_logits = compute_logits

    def intellect_add(
        self, samples: dict[str, SeededSequence], temperature: float, earlier: list[str]
    ) -> None:
        self._intellect_processor.add(samples, temperature, earlier)

    def intellect_finish(self, lengths: dict[str, int]) -> list[list[bytes]]:
        return self._intellect_processor.finish(lengths)

    def intellect_load(self, folder: str, precision: Precision) -> None:
        path = Path(folder)
        if has_adapter(path):
            outline = empty_model(path, precision, torch.device("meta"))
            self.reload_weights(weights_iterator=merged_tensors(outline, path, self.device))
        else:
            self.reload_weights(weights_path=folder)
        # On a CPU the head is packed into a copy, which a tied head's reload leaves as it was.
        if head := getattr(self.model_runner.get_model(), "lm_head", None):
            head.quant_method.process_weights_after_loading(head)


def _rows_of_v1(runner: Any) -> Rows:
    def rows() -> list[Row]:
        lengths = runner.optimistic_seq_lens_cpu.numpy()
        # A row is discarded while its prompt, or what was preempted, is still being prefilled.
        discarded = runner.discard_request_mask.np
        return [
            None if discarded[row] else (name, int(lengths[row]))
            for row, name in enumerate(runner.input_batch.req_ids)
        ]

    return rows


def _rows_of_v2(runner: Any) -> Rows:
    """This runner keeps no batch, so they are noted as `sample` is given one."""
    stock = runner.sample
    noted: list[Row] = []

    def sample(hidden: torch.Tensor, batch: Any, *arguments: Any) -> Any:
        lengths = (batch.num_computed_tokens_np + batch.num_scheduled_tokens).tolist()
        noted[:] = [
            (name, length) if length >= prefilled else None
            for name, length, prefilled in zip(
                batch.req_ids, lengths, batch.prefill_len_np.tolist(), strict=True
            )
        ]
        return stock(hidden, batch, *arguments)

    runner.sample = sample
    return lambda: noted
