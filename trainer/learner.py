"""The weights and their optimizer. This runs in a child of the trainer."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from node.engines.model import best_device
from node.engines.prefill import Prefill, prefill
from node.proof.rollouts import Group
from node.protocol.fields import digest_of
from node.protocol.run import Model, Precision
from trainer import grpo, models
from trainer.config import Config
from trainer.tasks.prepare import Tasks, prepare_tasks
from trainer.tasks.problem import ProblemSet


class Learner:
    def __init__(self, config: Config, description: Path) -> None:
        self._config = config
        self._description = description
        self.model, self._tokenizer = models.load_model(config.model, config.seed)
        models.save_description(self.model, self._tokenizer, description)
        # Not in training mode: dropout would make the policy differ from the workers'.
        self.model.to(best_device()).train(False)
        on_gpu = self.model.device.type == "cuda"
        automatic: Precision = "bf16" if on_gpu else "fp32"
        self._precision = automatic if config.precision == "auto" else config.precision
        self._optimizer = torch.optim.AdamW(
            self.model.parameters(), betas=(0.9, 0.99), weight_decay=0.0, fused=True
        )
        self._updates = 0

    def describe(self) -> tuple[Model, Precision]:
        name = self._config.model
        model = Model(
            # The owner's paths are nobody else's business.
            name=(Path(name).name if Path(name).is_absolute() else name)[:400],
            config=digest_of((self._description / "config.json").read_bytes()),
            tokenizer=digest_of((self._description / "tokenizer.json").read_bytes()),
            parameters=self.model.num_parameters(),
            vocabulary=self.model.config.vocab_size,
            width=self.model.config.hidden_size,
        )
        return model, self._precision

    def tokenise(self, problems: ProblemSet) -> Tasks:
        ends = models.end_tokens(self.model, self._tokenizer)
        context = self.model.config.max_position_embeddings
        return prepare_tasks(self._config, problems, self._tokenizer, ends, context)

    def save(self, folder: Path) -> None:
        models.save_checkpoint(self.model, self._description, folder)

    def train(self, batch: Sequence[Group]) -> dict[str, float]:
        """One step: an optimizer update for each equal part of the batch. Returns their means."""
        updates = self._config.training.updates
        parts = [batch[start::updates] for start in range(updates)]
        # The old policy is the one before this step. For the first part that is the current one.
        with torch.no_grad():
            old = [[each for _, each in self._forward(part)] for part in parts[1:]]
        results = [self._update(*pair) for pair in zip(parts, [None, *old], strict=True)]
        return {name: sum(each[name] for each in results) / updates for name in results[0]}

    def _update(self, groups: Sequence[Group], old: list[torch.Tensor] | None) -> dict[str, float]:
        training = self._config.training
        advantages = [each for group in groups for each in grpo.advantages(group.rewards)]
        # The paper averages over the tokens of each sample, and then over samples.
        lengths = [len(each.tokens) for group in groups for each in group.completions]
        weights = [1 / (length * len(lengths)) for length in lengths]

        loss = clipped = 0.0
        for index, (part, log_probabilities) in enumerate(self._forward(groups)):
            losses, cut = grpo.token_losses(
                log_probabilities,
                old[index] if old else log_probabilities.detach(),
                part.spread(advantages, torch.float32),
                training.epsilon,
                training.delta,
            )
            share = (losses * part.spread(weights, torch.float32)).sum()
            share.backward()
            loss += share.item()
            clipped += cut.sum().item()

        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), training.max_grad_norm)
        if not norm.isfinite():
            raise FloatingPointError("the gradient is not finite; the weights were left alone")
        self._updates += 1
        rate = training.learning_rate * min(1.0, self._updates / max(1, training.warmup_steps))
        self._optimizer.param_groups[0]["lr"] = rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return {
            "loss": loss,
            "grad_norm": norm.item(),
            "clip_ratio": clipped / sum(lengths),
            "advantage": sum(map(abs, advantages)) / len(advantages),
            "learning_rate": rate,
        }

    def _forward(self, groups: Sequence[Group]) -> Iterator[tuple[Prefill, torch.Tensor]]:
        samples = [(group.prompt, each.tokens) for group in groups for each in group.completions]
        parts = prefill(self.model, samples)
        while True:
            # Entered afresh for each part, because the caller's backward pass must not be inside.
            with torch.autocast(self.model.device.type, torch.bfloat16, self._precision == "bf16"):
                if (part := next(parts, None)) is None:
                    return
                chosen = part.log_probabilities(self.model, self._config.sampling.temperature)
            yield part, chosen
