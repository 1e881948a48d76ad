"""Under torchrun: `rank.py FOLDER` trains as `FOLDER/job` says, and leaves its results there."""

import os
import pickle
import sys
from pathlib import Path

from node.model.memory import footprint
from trainer.learner.learner import Learner
from trainer.learner.updates import mean_metrics, updates_of

# The ranks take the head a block at a time, as they would a real one.
footprint._SLICE_LOGITS = 3000
folder = Path(sys.argv[1])
config, description, batch, lora_spec = pickle.loads((folder / "job").read_bytes())
learner = Learner(config, description, lora_spec=lora_spec)
learner.restore(folder / "one")
if (
    lora_spec and config.precision == "fp32"
):  # As if a friend had all but one sample of each update.
    results = []
    for update in updates_of(batch, config.training, None):
        parts = []
        for part in (update.samples[:1], update.samples[1:]):
            learner.add(part, update.number)
            parts.append(learner.take())
        results.append(learner.apply(update, parts[0] + parts[1]))
    figures = mean_metrics(results)
else:
    figures = learner.train(batch)
learner.publish(folder / "policy")
learner.save(folder / "two")
learner.flush()
if os.environ["RANK"] == "0":
    (folder / "figures").write_bytes(pickle.dumps(figures))
os._exit(0)
