"""`gradients.py FOLDER` trains on each job in `FOLDER/jobs`, and notes what each update saw.

It also runs under torchrun.
"""

import os
import pickle
import sys
from pathlib import Path

from torch.distributed.tensor import DTensor

from trainer.learner.learner import Learner
from trainer.learner.ranks import Ranks


def last_update(ranks, config, description, sampling, batch):
    """Its loss, and the weights and their gradients as it began."""
    learner, seen = Learner(config, description, ranks, sampling), []
    update = learner._update

    def whole(tensor):
        return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().clone()

    def note(*_):
        weights = learner.weights.items()
        seen[:] = [{n: whole(w) for n, w in weights}, {n: whole(w.grad) for n, w in weights}]

    def noted_update(*arguments):
        seen.append(figures := update(*arguments))
        return figures

    learner._update = noted_update
    learner._optimizer.register_step_pre_hook(note)
    learner.train(batch)
    return seen


if __name__ == "__main__":
    folder, ranks = Path(sys.argv[1]), Ranks()
    found = [last_update(ranks, *job) for job in pickle.loads((folder / "jobs").read_bytes())]
    if not ranks.own:
        (folder / "found").write_bytes(pickle.dumps(found))
    os._exit(0)
