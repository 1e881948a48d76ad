"""Environments: users' code that answers the model's turns. Start with `play.py`.

A worker and a validator run the same `EpisodeRunner`. It turns tokens into text for a process that
`environments.py` starts, in which `host.py` serves one of the `kinds`.
"""
