"""From weights to signed manifests and heads. Start with `publisher.py`.

`folder.py` is the daemon of `intellect-trainer publish`.
"""
