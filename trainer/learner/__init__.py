"""The weights, the loss and the ranks. No other part of the trainer imports torch.

Start with `learner.py` and `grpo.py`. Daemons come in through `launch.py`.
"""
