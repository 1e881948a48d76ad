"""What is known of a simulated run so far, and the report that it ends in."""

import time
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

from node.runtime.status import Status
from sim.cheats.confessions import Confession
from sim.scenarios.loading import Scenario
from trainer.state.database import Database

_COUNTS = ("accepted", "rejected", "trained_on", "credit", "gradient_tokens")


@dataclass
class RunProgress:
    """What the trainer and the nodes have told of a simulated run."""

    scenario: Scenario
    started: float = field(default_factory=time.monotonic)
    run: str | None = None
    dashboard: str = ""
    steps: list[dict[str, Any]] = field(default_factory=list)
    accuracy: dict[int, float] = field(default_factory=dict)
    slashed: dict[str, dict[str, str]] = field(default_factory=dict)
    confessions: dict[str, list[Confession]] = field(default_factory=dict)
    statuses: dict[str, Status] = field(default_factory=dict)
    resumed_at: list[int] = field(default_factory=list)
    peak_memory: int = 0
    ending: dict[str, Any] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def note(self, event: dict[str, Any]) -> None:
        """Take in one of the trainer's lines."""
        match event["event"]:
            case "step":
                self.steps.append({key: event[key] for key in event if key != "event"})
            case "evaluation":
                self.accuracy[event["step"]] = event["accuracy"]
            case "slashed":
                self.slashed[event["name"]] = event
            case "resumed":
                self.resumed_at.append(event["step"])
                self.steps = [each for each in self.steps if each["step"] <= event["step"]]
            case "finished":
                self.ending = event

    def report(self) -> dict[str, Any]:
        # A member with no role has only fetched the model.
        members = {member["name"]: member for member in self.ending["nodes"] if member["roles"]}
        specs = {spec.name: spec for spec in self.scenario.nodes}
        nodes = []
        harmful = self._forged_and_trained_on(members)
        for name in specs | members:
            spec = specs.get(name)
            member = members.get(name, {})
            slash = self.slashed.get(name, {})
            confessions = self.confessions.get(name, [])
            # A worker may have made one more, which the owner no longer took.
            sent = confessions[: member.get("submissions") or None]
            nodes.append(
                {
                    "name": name,
                    "role": member["roles"][0] if member else specs[name].role,
                    "behaviour": spec.behaviour if spec else "honest",
                    **{count: member.get(count, 0) for count in _COUNTS},
                    "rewards": member.get("rewards", []),
                    "slashed": name in self.slashed,
                    "fault": member.get("fault"),
                    "reason": slash.get("reason"),
                    "evidence": slash.get("evidence"),
                    "forgeries": sum(map(bool, sent)),
                    "forged_trained_on": len(harmful.intersection(chain(*confessions))),
                }
            )
        return {
            "version": 1,
            "run": self.run,
            "seed": self.scenario.config.seed,
            "steps": self.ending["steps"],
            "ended_because": self.ending["reason"],
            "seconds": round(self.seconds, 1),
            "peak_memory": self.peak_memory,
            "resumed_at": self.resumed_at,
            "eval_before": self.accuracy.get(0),
            "eval_after": self.accuracy.get(self.ending["steps"]),
            "final_model": self.ending["model"],
            "final_adapter": self.ending.get("adapter"),
            "dashboard": str(Path(self.ending["model"]).with_name("dashboard.html")),
            "nodes": nodes,
            "history": self.steps,
        }

    def _forged_and_trained_on(self, members: dict[str, Any]) -> set[tuple[int, int, int]]:
        """Each counts against the worker that forged it, and any false validator that had it."""
        with closing(Database(Path(self.ending["model"]).with_name("ledger.sqlite"))) as database:
            trained = set(database.trained())
        return {
            (step, slot, seed)
            for name, member in members.items()
            for step, slot, seed in chain(*self.confessions.get(name, []))
            if (member["key"], step, slot) in trained
        }
