"""The weights in training, their optimizer and the ranks. The loss is in `node.model`.

Start with `learner.py`. The daemon calls it through `rank0.py`.
"""
