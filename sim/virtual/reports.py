"""What `intellect-sim plan` prints: fields for a program, and lines for a person."""

from typing import Any

from sim.virtual.faults import explore
from sim.virtual.forecast import bottleneck, gains, pace_of
from sim.virtual.spec import PoolPlan

_ADDITIONS = {
    "workers": "twice the workers",
    "validators": "twice the validators",
    "broadcast": "lines, publishing and loading twice as fast",
    "learner": "a learner twice as fast",
}


def report_pace(plan: PoolPlan, seed: int) -> tuple[dict[str, Any], list[str]]:
    pace = pace_of(plan, seed)
    gained = gains(plan, seed, pace)
    part, seconds = bottleneck(gained), pace.seconds_per_step
    outcome = {
        "version": 1,
        "seed": seed,
        "steps": plan.config.steps,
        "seconds_per_step": seconds,
        "learner_busy": pace.learner_busy,
        "wasted": pace.wasted,
        "bottleneck": part,
        "worker_capacity": plan.worker_capacity,
        "validator_capacity": plan.validator_capacity,
        "gains": gained,
    }
    worth = "Give owner.generates_per_second to learn whether the swarm pays."
    if alone := plan.seconds_alone:
        speedup, most = alone / seconds, alone / plan.least_seconds
        outcome |= {"speedup": speedup, "most_speedup": most}
        worth = f"It has {speedup:.2f} times the speed of the owner alone, of at most {most:.2f}."
    step = f"{seconds:.1f} s" if seconds < 120 else f"{seconds / 60:,.1f} min"
    waits = "The learner sets the pace." if part == "learner" else f"It waits for the {part}."
    return outcome, [
        f"Simulated: {plan.config.steps} steps of {step} each.",
        f"The learner is busy {pace.learner_busy:.0%} of the time. {waits}",
        f"{pace.wasted:.0%} of the generated tokens are wasted.",
        f"The workers can do {plan.worker_capacity:.2f} times what the learner needs, "
        f"and the validators {plan.validator_capacity:.2f} times.",
        worth,
        "A step would be shorter by",
        *(f"{max(0, gain):6.0%}  with {_ADDITIONS[name]}" for name, gain in gained.items()),
    ]


def report_faults(plan: PoolPlan, first: int, count: int) -> tuple[dict[str, Any], list[str]]:
    found = explore(plan, range(first, first + count))
    failures = [{"seed": seed, "failure": text} for seed, texts in found for text in texts]
    lines = [f"--seed {each['seed']} --faults 1: {each['failure']}" for each in failures]
    failed = len({each["seed"] for each in failures})
    lines.append(f"{count - failed} of {count} schedules of faults ended well.")
    return {"version": 1, "seed": first, "schedules": count, "failures": failures}, lines
