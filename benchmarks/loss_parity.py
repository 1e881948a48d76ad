"""Our loss and its gradient beside those of TRL's GRPOTrainer with `delta`, on the same tensors.

    make install EXTRAS=compute,dev,bench
    .venv/bin/python benchmarks/loss_parity.py

Old and reference log-probabilities are spread widely, so that every clipping branch is taken. TRL's
loss has no entropy term by default, so ours is compared without it.
"""

import os
import tempfile

import torch
from transformers import AutoModelForCausalLM

from node.engines.model import build_model
from node.engines.prefill import pack
from trainer.config import TrainingConfig
from trainer.learner.grpo import token_terms
from trainer.learner.starting_model import StartingModel

SAMPLES, PROMPT, LONGEST = 16, 5, 40


def main() -> None:
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    base, rules = StartingModel("tiny"), TrainingConfig(kl_coefficient=0.1, entropy_coefficient=0)
    prompts, tokens = torch.randint(6, (SAMPLES, PROMPT)), torch.randint(6, (SAMPLES, LONGEST))
    lengths = torch.randint(1, LONGEST + 1, (SAMPLES,))
    mask = torch.arange(LONGEST) < lengths[:, None]
    old, reference = torch.randn(2, SAMPLES, LONGEST) - 2
    advantages = torch.randn(SAMPLES)

    ours = build_model(base.folder, "fp32").requires_grad_()
    rows = zip(prompts.tolist(), tokens.tolist(), lengths, strict=True)
    (packed,) = pack([(tuple(prompt), tuple(each[:n])) for prompt, each, n in rows], 8192)
    new, entropy = packed.run(ours).scores(ours, 1.0)
    order = packed.numbers
    each = [table[order][mask[order]] for table in (old, reference)]
    spread = packed.spread(advantages.tolist(), torch.float32, new.device)
    terms = token_terms(new, *each, entropy, spread, rules)
    weights = packed.spread((1 / lengths / SAMPLES).tolist(), torch.float32, new.device)
    our_loss = (terms.loss * weights).sum()
    our_loss.backward()

    with tempfile.TemporaryDirectory() as folder:
        config = GRPOConfig(
            folder,
            loss_type="grpo",
            epsilon=rules.epsilon,
            delta=rules.delta,
            beta=rules.kl_coefficient,
            use_bias_correction_kl=False,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to=[],
        )
        theirs = AutoModelForCausalLM.from_pretrained(base.folder, dtype=torch.float32)
        dataset = Dataset.from_list([{"prompt": "1"}])
        trainer = GRPOTrainer(theirs, len, config, dataset, processing_class=base.tokenizer)
        trainer.current_gradient_accumulation_steps = 1
        inputs = {
            "prompt_ids": prompts,
            "prompt_mask": torch.ones_like(prompts),
            "completion_ids": tokens,
            "completion_mask": mask.long(),
            "advantages": advantages,
            "old_per_token_logps": old,
            "ref_per_token_logps": reference,
        }
        their_loss = trainer.compute_loss(theirs, inputs)
        their_loss.backward()

    a, b = (torch.cat([p.grad.flatten() for p in model.parameters()]) for model in (ours, theirs))
    beyond = int((((new - each[0]).exp() > rules.delta) & (spread < 0)).sum())
    print(f"{len(new)} tokens, {int(terms.clipped.sum())} clipped, {beyond} of them by delta")
    print(f"loss {our_loss.item():.7f}, TRL's {their_loss.item():.7f}")
    print(f"|gradient - TRL's| / |TRL's| = {(a - b).norm() / b.norm():.1e}")
    torch.testing.assert_close((our_loss, a), (their_loss, b))


if __name__ == "__main__":
    main()
