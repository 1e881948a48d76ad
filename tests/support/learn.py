"""`learn.py MODULE JOB OUT` trains on the batches in JOB, with the `Learner` of that module."""

import importlib
import json
import sys
from pathlib import Path

import torch

from node.proof.rollouts import Completion, Group
from trainer.config import config_from

module, job, out = sys.argv[1:]
table, batches = json.loads(Path(job).read_text())
learner = importlib.import_module(module).Learner(config_from(table, Path(job)), Path())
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
