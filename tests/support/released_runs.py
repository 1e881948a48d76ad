"""`released_runs.py FOLDER...`, under the first release, begins the run of each `run.toml`.

It leaves the run in `FOLDER/home`, with a saved state, and its first policy in `FOLDER/released`.
"""

import sys
from pathlib import Path

from node.home import Home
from trainer.leader import Leader
from trainer.results import open_results

from node.rewards.abilities import abilities_from
from trainer.config import load_config

for folder in map(Path, sys.argv[1:]):
    plugins = [f"{path}:{path.stem}" for path in folder.glob("*.py")]
    abilities = abilities_from((folder / "allow-code").exists(), plugins)
    leader = Leader(config := load_config(folder / "run.toml"), abilities)
    recipe, _ = leader.prepare(folder / "description", folder / "pages")
    with Home(folder / "home") as home:
        results = open_results(home, config, recipe, folder / "description", fresh=True)
    leader.start(results.description, None)
    leader.save(results.state(1))
    leader.publish(folder / "released")
    leader._learner.flush()
