"""What runs inside each of vLLM's workers. This file alone knows the model runner's insides.

One hook on `compute_logits` both records the hidden states and makes the seeded draws, so the two
cannot disagree on a position. It raises the drawn token's logit to infinity, and vLLM, which is
asked to decode greedily, picks that.
"""

from typing import Any

import torch

from node.proof.recorder import Recorder
from node.proof.sampling import Distributions
from node.runtime.watchdog import report_progress


class Extension:
    """vLLM mixes this into its worker class, so every name has a prefix of ours."""

    model_runner: Any
    rank: int
    _intellect_recorder: Recorder | None = None
    _intellect_temperature = 0.0

    def intellect_install(self) -> None:
        model = self.model_runner.get_model()
        stock = model.compute_logits

        def compute_logits(hidden: torch.Tensor) -> torch.Tensor | None:
            report_progress()
            logits: torch.Tensor | None = stock(hidden)
            if logits is not None and self._intellect_recorder:
                self._intellect_step(self._intellect_recorder, hidden, logits)
            return logits

        model.compute_logits = compute_logits

    def intellect_begin(self, temperature: float) -> None:
        self._intellect_recorder, self._intellect_temperature = Recorder(), temperature

    def intellect_finish(self, lengths: dict[int, int]) -> dict[int, list[bytes]]:
        recorder, self._intellect_recorder = self._intellect_recorder, None
        return recorder.finish(lengths) if recorder and self.rank == 0 else {}

    def intellect_load(self, folder: str) -> None:
        self.reload_weights(weights_path=folder)  # type: ignore[attr-defined]
        # On a CPU the head is packed into a copy, which a tied head's reload leaves as it was.
        head = self.model_runner.get_model().lm_head
        head.quant_method.process_weights_after_loading(head)

    def _intellect_step(
        self, recorder: Recorder, hidden: torch.Tensor, logits: torch.Tensor
    ) -> None:
        runner = self.model_runner
        lengths = runner.optimistic_seq_lens_cpu.numpy()
        draws = []
        for row, name in enumerate(runner.input_batch.req_ids):
            # A row is discarded while its prompt, or what was preempted, is still being prefilled.
            if not runner.discard_request_mask.np[row]:
                request = runner.requests[name]
                ours = request.sampling_params.extra_args
                position = int(lengths[row]) - len(request.prompt_token_ids)
                draws.append((row, ours["sample"], position, ours["seed"]))
        if not draws:
            return
        rows, _, positions, seeds = torch.tensor(draws).T.to(logits.device, non_blocking=True)
        if self.rank == 0:  # Every rank has the same hidden states.
            recorder.add([(sample, position) for _, sample, position, _ in draws], hidden[rows])
        if self._intellect_temperature:
            distributions = Distributions(logits, self._intellect_temperature)
            logits[rows, distributions.draw(rows, seeds, positions)] = torch.inf
