"""What the trainer tells its owner: lines on standard output, and `metrics.jsonl`."""

import json
from collections.abc import Sequence
from pathlib import Path

import msgspec

from node.command import emit
from node.protocol.fields import short
from trainer.batches import Ready
from trainer.pool import Member, Pool


class Events:
    """With --json each is one object, and all but the first have an `event` field."""

    def __init__(self, as_json: bool, metrics: Path) -> None:
        self._as_json = as_json
        self._metrics = metrics

    def ready(self, address: str, run_id: str) -> None:
        emit(self._as_json, f"Ready. Run {run_id} at {address}", address=address, run=run_id)

    def step(self, step: int, figures: dict[str, float]) -> None:
        text = (
            f"step {step}: reward {figures['reward']:.3f}, {figures['filtered']:.0%} filtered, "
            f"mean |advantage| {figures['advantage']:.2f}, gradient norm {figures['grad_norm']:.3g}"
            f", delta {figures['delta_bytes'] / 1e6:.2f} MB, {figures['seconds']:.1f} s"
        )
        self._record(text, event="step", step=step, **figures)

    def trained(self, step: int, batch: Sequence[Ready]) -> None:
        """Which groups made this step's policy, in `trained.jsonl`."""
        groups = [(ready.key, ready.step, ready.group.slot) for ready in batch]
        with self._metrics.with_name("trained.jsonl").open("a") as file:
            file.write(json.dumps({"version": 1, "step": step, "groups": groups}) + "\n")

    def evaluation(self, step: int, accuracy: float) -> None:
        text = f"step {step}: held-out accuracy {accuracy:.3f}"
        self._record(text, event="evaluation", step=step, accuracy=accuracy)

    def slashed(self, member: Member, evidence: Path) -> None:
        name, key = member.heartbeat.name, member.invite.key
        text = f"slashed {name} (key {short(key)}): {member.slashed}. Evidence: {evidence}"
        fields = {"name": name, "key": key, "reason": member.slashed, "evidence": str(evidence)}
        self._record(text, event="slashed", **fields)

    def finished(self, steps: int, reason: str, model: Path, pool: Pool) -> None:
        nodes = [
            {
                "key": key,
                "name": member.heartbeat.name,
                "roles": member.heartbeat.roles,
                "slashed": member.slashed,
                "submissions": member.submissions,
                **msgspec.structs.asdict(member.totals),
            }
            for key, member in pool.members.items()
        ]
        text = f"Finished: {reason}. The model is in {model}"
        self._record(
            text, event="finished", steps=steps, reason=reason, model=str(model), nodes=nodes
        )

    def _record(self, text: str, **fields: object) -> None:
        with self._metrics.open("a") as file:
            file.write(json.dumps({"version": 1, **fields}) + "\n")
        emit(self._as_json, text, **fields)
