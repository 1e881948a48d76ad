"""What the trainer tells its owner: lines on standard output, and `metrics.jsonl`."""

import json
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from node import commands
from node.bounded import keep_newest
from node.protocol.fields import MiB, short
from node.runtime.disk import block_for_room
from node.runtime.files import append, drop_cut_line
from node.runtime.output import emit
from node.runtime.reading import read_log
from node.wording import counted
from trainer.metrics.collapse import CollapseWatch
from trainer.metrics.gain import RECENT_STEPS, Share
from trainer.pool.membership.member import Member

_MAX_HISTORY = 50_000
_NAMED_SHARES = 5
# The longest line is the last of a run, which describes every member.
_MAX_LINE_SIZE = 64 * MiB

#: Also gets the metrics of each step and evaluation.
Track = Callable[[dict[str, float]], object]


class _Line(msgspec.Struct):
    event: str
    step: int = 0


# What is read of each kind of line, here or by the dashboard.
_NEEDED: dict[str, dict[str, type]] = {
    "step": {"step": int, "delta_bytes": float},
    "evaluation": {"step": int, "accuracy": float},
    "reward": {"step": int, "functions": dict, "edits": int},
    "warning": {"step": int, "warning": str},
}


def _checked(event: Any) -> dict[str, Any]:
    """Raises for a stored line that would break whatever shows it."""
    kind = msgspec.convert(event, _Line).event
    for name, shape in _NEEDED.get(kind, {}).items():
        msgspec.convert(event.get(name), shape)
    if kind == "step":
        msgspec.convert([event[name] for name in event.keys() - {"event"}], list[float])
    return dict(event)


def _in_words(shares: list[Share]) -> str:
    named, others = shares[:_NAMED_SHARES], shares[_NAMED_SHARES:]
    text = ", ".join(f"{each.name} {each.share:.0%}" for each in named)
    rest = sum(each.share for each in others)
    return f"{text}, {len(others)} more {rest:.0%}" if others else text


def read_events(path: Path) -> Iterator[dict[str, Any]]:
    return read_log(path, _MAX_LINE_SIZE, _checked)


class Events:
    """The events of a run, which are printed, recorded and remembered for the dashboard.

    With --json each is one object, and all but the first have an `event` field.
    """

    def __init__(
        self, as_json: bool, path: Path, first_step: int = 0, track: Track = lambda _: None
    ) -> None:
        self._track = track
        self.as_json = as_json
        self._path = path
        self._watch = CollapseWatch()
        #: Each machine's part of the work, which a step's line ends with.
        self.shares: Callable[[], list[Share]] = list
        #: By step, for the weights that survive.
        self.history: dict[int, dict[str, float]] = {}
        self.accuracy: dict[int, float] = {}
        self.warnings = deque[str](maxlen=3)
        self._reward: dict[str, Any] = {}
        drop_cut_line(path)
        for event in read_events(path):
            if event.get("step", 0) <= first_step:
                self._remember(event)

    @property
    def reward_edits(self) -> int:
        return int(self._reward.get("edits", 0))

    def ready(
        self, address: str, run_id: str, step: int, url: str, owner: str, join: str, ticket: str
    ) -> None:
        """Says that the run is on offer.

        `join` is the line for a friend. It may hold the `ticket`, so neither is recorded.
        """
        text = f"Ready. Run {run_id} at {address}"
        if step:
            text += f", resumed at step {step}"
        emit(
            self.as_json,
            f"{text}. Dashboard: {url}",
            address=address,
            run=run_id,
            step=step,
            monitor=url,
            dashboard=url,
            owner=owner,
            join=join,
            ticket=ticket,
        )
        if not self.as_json:
            emit(False, "Send this line to a friend:")
            emit(False, f"  {join}")

    def reward(self, step: int, functions: dict[str, dict[str, object]]) -> None:
        """What the owner grades with from here on. It is recorded if it is new."""
        if functions != self._reward.get("functions"):
            edits = self._reward.get("edits", -1) + 1
            changed = "the reward has changed; " if edits else ""
            text = f"step {step}: {changed}grading with "
            text += ", ".join(f"{name} x {each['weight']:g}" for name, each in functions.items())
            self._record(text, event="reward", step=step, functions=functions, edits=edits)

    def step(self, step: int, metrics: dict[str, float]) -> None:
        if self._reward:
            metrics = metrics | {"reward_edits": self._reward["edits"]}
        text = f"step {step}: reward {metrics['reward']:.3f}, {metrics['filtered']:.0%} filtered, "
        if "grad_norm" in metrics:
            text += f"mean |advantage| {metrics['advantage']:.2f}, "
            text += f"gradient norm {metrics['grad_norm']:.3g}, "
        text += f"delta {metrics['delta_bytes'] / 1e6:.2f} MB, {metrics['seconds']:.1f} s"
        if "seconds_alone" in metrics:
            metrics = metrics | {"speedup": self._speedup(step, metrics)}
        if shares := self.shares():
            if "speedup" in metrics:
                text += f", {metrics['speedup']:.1f} times as fast as alone"
            text += f"; work by {_in_words(shares)}"
        self._record(text, event="step", step=step, **metrics)
        self._track({"step": step, **metrics})
        warnings = [f"a sign of collapse: {each}" for each in self._watch.see(metrics)]
        if skipped := metrics["skipped"]:
            warnings.append(f"skipped {skipped:g} updates whose loss or gradient was not finite")
        for warning in warnings:
            self._record(f"step {step}: {warning}", event="warning", step=step, warning=warning)

    def _speedup(self, step: int, metrics: dict[str, float]) -> float:
        """Over the recent steps. The first is left out, as it also waits for nodes to start."""
        earlier = (self.history.get(n, {}) for n in range(max(2, step - RECENT_STEPS + 1), step))
        recent = [each for each in (*earlier, metrics) if "seconds_alone" in each]
        return sum(each["seconds_alone"] for each in recent) / sum(e["seconds"] for e in recent)

    def saved(self, step: int) -> None:
        self._record(f"step {step}: saved", event="saved", step=step)

    def evaluation(
        self, step: int, accuracy: float, unscored: int = 0, metrics: dict[str, float] | None = None
    ) -> None:
        text = f"step {step}: held-out accuracy {accuracy:.3f}"
        if unscored:
            text += f", without {counted(unscored, 'task')} that got no score"
        fields = {"accuracy": accuracy, "unscored": unscored} | (
            {"samples": metrics} if metrics else {}
        )
        self._record(text, event="evaluation", step=step, **fields)
        self._track({"step": step, "accuracy": accuracy})

    def slashed(self, member: Member, evidence: Path, command: str = "") -> None:
        """`command` replays the evidence, if all that it needs was kept."""
        name = member.heartbeat.name
        key = member.invite.key
        text = f"slashed {name} (key {short(key)}): {member.slashed}. Evidence: {evidence}"
        if command:
            text += f". To replay it: `{command}`"
        self._record(
            text, event="slashed", name=name, key=key, reason=member.slashed, evidence=str(evidence)
        )

    def finished(
        self,
        steps: int,
        reason: str,
        model: Path,
        adapter: Path | None,
        nodes: list[dict[str, Any]],
        only_generated: str = "",
    ) -> None:
        """A run that has `only_generated` gives the start of its id there."""
        text = f"Finished: {reason}. The model is in {model}"
        if only_generated:
            command = commands.write_rollouts(only_generated)
            text = f"Finished: {reason}. Write the data set with `{command}`"
        paths = {"model": str(model)}
        if adapter:
            text += f", and its adapter in {adapter}"
            paths["adapter"] = str(adapter)
        self._record(text, event="finished", steps=steps, reason=reason, **paths, nodes=nodes)

    def _record(self, text: str, **fields: object) -> None:
        line = json.dumps({"version": 1, **fields}).encode() + b"\n"
        block_for_room(lambda: append(self._path, line), self._path)
        self._remember(fields)
        emit(self.as_json, text, **fields)

    def _remember(self, event: dict[str, Any]) -> None:
        match event["event"]:
            case "step":
                self.history[event["step"]] = {
                    k: event[k] for k in event.keys() - {"event", "version"}
                }
                keep_newest(self.history, _MAX_HISTORY)
            case "evaluation":
                self.accuracy[event["step"]] = event["accuracy"]
            case "reward":
                self._reward = event
                if event["edits"]:
                    self.warnings.append(f"step {event['step']}: the reward has changed")
            case "warning":
                self.warnings.append(f"step {event['step']}: {event['warning']}")
