"""Reward functions as a script for TRL has them. `test_rewards.py` gives them to both."""

import asyncio


def correct(completions, solution, **kwargs):
    return [
        float(c[0]["content"] == s) if s else None
        for c, s in zip(completions, solution, strict=True)
    ]


def brief(prompts, completion_ids, trainer_state, **kwargs):
    share = trainer_state.global_step / trainer_state.max_steps
    return [
        share - len(ids) / len(p[0]["content"])
        for p, ids in zip(prompts, completion_ids, strict=True)
    ]


async def judged(completions, level, **kwargs):
    await asyncio.sleep(0.01)
    return [
        None if "4" in c[0]["content"] else n / 2 for c, n in zip(completions, level, strict=True)
    ]


def tidy(completions, log_metric, **kwargs):
    has_digits = [c[0]["content"].isdigit() for c in completions]
    log_metric("digits", sum(has_digits) / len(has_digits))
    kwargs["log_extra"]("has_digits", has_digits)
    return [0.5 * each for each in has_digits]
