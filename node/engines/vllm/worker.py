"""What runs inside each of vLLM's workers. This file alone knows its model runner's insides."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from node.engines.vllm.logits import Row, SeededLogitsProcessor, SeededSequence
from node.model.devices import ExactPowers, pin_numerics
from node.model.weights import base_tensors
from node.protocol.run import Sampling
from node.runtime.watchdog import report_progress

#: The rows of the logits that are being computed.
Rows = Callable[[], list[Row]]

# Each worker imports this before it captures its graphs, and calls nothing of ours until after.
pin_numerics()


class Extension:
    """Our methods of vLLM's worker. vLLM mixes them into its class, so each name has a prefix."""

    device: torch.device
    model_runner: Any
    rank: int
    reload_weights: Callable[..., None]

    def intellect_install(self) -> None:
        processor = SeededLogitsProcessor(proves=self.rank == 0)
        self._intellect_processor = processor
        rows = _rows_of(self.model_runner)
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
        self, samples: dict[str, SeededSequence], sampling: Sampling, earlier: list[str]
    ) -> None:
        self._intellect_processor.add(samples, sampling, earlier)

    def intellect_finish(self, lengths: dict[str, int]) -> list[tuple[list[bytes], bytes]]:
        return self._intellect_processor.finish(lengths)

    def intellect_load(self, folder: str) -> None:
        self.reload_weights(weights_iterator=base_tensors(Path(folder)))
        model = self.model_runner.get_model()
        # On a CPU the head is packed into a copy, which a tied head's reload leaves as it was.
        if head := getattr(model, "lm_head", None):
            head.quant_method.process_weights_after_loading(head)

    def intellect_remake_position_tables(self) -> None:
        """vLLM makes them on the device. A validator's come from the CPU, with other last bits."""
        for module in self.model_runner.get_model().modules():
            if hasattr(module, "cos_sin_cache") and hasattr(module, "_compute_cos_sin_cache"):
                with torch.device("cpu"), ExactPowers():
                    module.cos_sin_cache.copy_(module._compute_cos_sin_cache())


def _rows_of(runner: Any) -> Rows:
    """The runner keeps no batch, so they are noted as `sample` is given one."""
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
