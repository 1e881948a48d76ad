"""A whole model learns sums. To run it with TRL, import from `trl` instead.

python examples/trl/whole_model_on_math.py [MODEL]
"""

import re
import sys

import torch
from datasets import Dataset

from intellect_node import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M"
sums = [{"prompt": f"{a} + {b} =", "total": a + b} for a in range(10, 40) for b in range(10, 40)]
dataset = Dataset.from_list(sums).train_test_split(test_size=8, seed=0)


def closeness(completions, total, **_):
    """1 for the right number, less for one that is off, and 0 for none."""
    found = (re.search(r"\d{1,6}", each) for each in completions)
    pairs = zip(found, total, strict=True)
    return [1 / (1 + abs(int(number[0]) - right)) if number else 0.0 for number, right in pairs]


args = GRPOConfig(
    output_dir="sums",
    max_steps=4,
    learning_rate=1e-5,
    per_device_train_batch_size=16,
    max_completion_length=8,
    logging_steps=2,
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(model, closeness, args, dataset["train"], dataset["test"])
trainer.train()
print(trainer.evaluate()["eval_reward"])
trainer.save_model()
