"""A model learns to call a tool. To run it with TRL, import from `trl` instead.

python examples/trl/tools.py [MODEL]
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig

from intellect_node import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "Qwen/Qwen3-0.6B"
dataset = Dataset.from_list(
    [
        {"prompt": [{"role": "user", "content": f"What is {a} times {b}?"}], "product": str(a * b)}
        for a in range(137, 1000, 211)
        for b in range(263, 1000, 173)
    ]
)


def multiply(a: int, b: int) -> int:
    """Multiplies two integers.

    Args:
        a: The first integer.
        b: The second integer.
    """
    return a * b


def is_right(completions, product, **_):
    """A short answer with the right number is best, and a call that got no answer worst."""

    def score(last, right):
        if last.get("tool_calls"):
            return -1.0
        return float(right in last["content"].replace(",", "")) - len(last["content"]) / 1000

    pairs = zip(completions, product, strict=True)
    return [score(messages[-1], right) for messages, right in pairs]


args = GRPOConfig(
    output_dir="multiplies",
    max_steps=2,
    learning_rate=1e-4,
    num_generations=4,
    per_device_train_batch_size=4,
    max_completion_length=96,
    chat_template_kwargs={"enable_thinking": False},
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=is_right,
    args=args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    tools=[multiply],
)
trainer.train()
trainer.save_model()
