"""Environments: users' code that answers the model's turns. Start with `runner.py`.

A worker and a validator run the same `EpisodeRunner`. It turns tokens into text for the processes
of `processes.py`: a host (`host.py`) has loaded one of the `kinds`, and forks an `EnvWorker`
(`worker.py`) for each group.
"""
