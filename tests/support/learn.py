"""`learn.py MODULE JOB DESCRIPTION OUT` trains on JOB's batches, with that module's `Learner`."""

import importlib
import json
import sys
from pathlib import Path

import torch

from node.proof.rollouts import Completion, Group
from trainer.config import config_from

module, job, description, out = sys.argv[1:]
table, batches = json.loads(Path(job).read_text())
config = config_from(table, Path(job))
learner = importlib.import_module(module).Learner(config, Path(description))
weights = [{name: each.detach().clone() for name, each in learner.weights.items()}]
for batch in batches:
    learner.train(
        [
            Group(
                0, tuple(prompt), tuple(Completion(tuple(t), ()) for t in samples), tuple(rewards)
            )
            for prompt, samples, rewards in batch
        ]
    )
torch.save([*weights, {name: each.detach() for name, each in learner.weights.items()}], out)
