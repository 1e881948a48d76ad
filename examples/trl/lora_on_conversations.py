"""An adapter learns from two weighted rewards. To run it with TRL, import from `trl` instead.

python examples/trl/lora_on_conversations.py [MODEL]
"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig

from intellect_node import GRPOConfig, GRPOTrainer

model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = """
Answer in one short sentence.
"""
topics = ["rain", "bread", "music", "bees", "glass", "sleep", "trains", "salt"]
dataset = Dataset.from_list(
    [
        {
            "prompt": [
                {"role": "system", "content": SYSTEM},
                {"role": "user", "content": f"Tell me about {topic}."},
            ],
            "topic": topic,
        }
        for topic in topics
    ]
)


def on_topic(completions, topic, **_):
    pairs = zip(completions, topic, strict=True)
    return [float(word in messages[0]["content"].lower()) for messages, word in pairs]


def brevity(completions, **_):
    return [-len(messages[0]["content"]) / 100 for messages in completions]


args = GRPOConfig(
    output_dir="brief",
    num_train_epochs=1,
    learning_rate=2e-4,
    lr_scheduler_type="cosine",
    warmup_steps=0.25,
    beta=0.04,
    reward_weights=[1.0, 0.5],
    num_generations=4,
    per_device_train_batch_size=4,
    gradient_accumulation_steps=2,
    max_completion_length=24,
    temperature=0.7,
    top_k=20,
    top_p=0.95,
    logging_steps=1,
    bf16=torch.cuda.is_available(),
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=[on_topic, brevity],
    args=args,
    train_dataset=dataset,
    peft_config=LoraConfig(r=8, lora_alpha=16, task_type="CAUSAL_LM"),
)
trainer.train()
trainer.save_model()
