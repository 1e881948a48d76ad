"""Under torchrun: `rank.py FOLDER` trains as `FOLDER/job` says, and leaves its results there."""

import os
import pickle
import sys
from pathlib import Path

from trainer.learner.learner import Learner

folder = Path(sys.argv[1])
config, description, batch = pickle.loads((folder / "job").read_bytes())
learner = Learner(config, description)
learner.restore(folder / "one")
figures = learner.train(batch)
learner.publish(folder / "policy")
learner.save(folder / "two")
learner.flush()
if os.environ["RANK"] == "0":
    (folder / "figures").write_bytes(pickle.dumps(figures))
os._exit(0)
