"""Gathers what the page shows, from the parts of a running trainer."""

import json
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from node.net.heads import Heads
from node.proof.rollouts import Group
from node.protocol.envelope import Signed
from node.protocol.run import Run, recipe_of
from node.runtime.files import write_atomically
from node.runtime.monitor import Document
from node.transfer.catalog import Catalog
from trainer.dashboard.page import render_page
from trainer.metrics.events import Events
from trainer.metrics.timeline import Timeline
from trainer.pool.members import Pool
from trainer.pool.views import describe_member
from trainer.rollouts.jobs import Jobs
from trainer.rollouts.steps import Steps

_MAX_POINTS, _MAX_NODES, _MAX_REJECTIONS, _MAX_TEXT = 400, 200, 30, 1500
# Of each end of an episode.
_MAX_TURNS = 12
_HTML = "text/html; charset=utf-8"


@dataclass
class Board:
    step_count: int
    steps: Steps
    run: Signed[Run]
    heads: Heads
    catalog: Catalog
    pool: Pool
    jobs: Jobs
    timeline: Timeline
    events: Events
    description: Path

    def __post_init__(self) -> None:
        self._tokenizer = Tokenizer.from_file(str(self.description / "tokenizer.json"))

    def pages(self) -> dict[str, Document]:
        return {
            "/": lambda: (_HTML, render_page()),
            "/state": lambda: ("application/json", json.dumps(self.state()).encode()),
        }

    def save(self, path: Path) -> None:
        write_atomically(path, render_page(self.state()))

    def state(self) -> dict[str, Any]:
        head, model = self.heads.current, recipe_of(self.run).model
        history = list(self.events.history.values())
        nodes = [describe_member(self.pool, key) for key in self.pool.members]
        nodes.sort(key=lambda node: (node["state"] == "dead", -node["credit"]))
        size = 2 * model.parameters
        return {
            "version": 1,
            "run": self.run.digest,
            "name": self.run.body.name,
            "model": model.name,
            "state": head.state,
            "activity": self.steps.activity,
            "step": head.newest.step,
            "steps": self.step_count,
            "history": history[:: -(len(history) // _MAX_POINTS + 1)][::-1],
            "accuracy": sorted(self.events.accuracy.items())[-_MAX_POINTS:],
            "warnings": list(self.events.warnings),
            "timeline": self._timeline(),
            "checkpoint_bytes": size,
            "saved_bytes": sum(size - each["delta_bytes"] for each in history),
            "members": len(nodes),
            "slashed": len(self.pool.banned),
            "nodes": [node | {"policy": self._policy_of(node)} for node in nodes[:_MAX_NODES]],
            "rejections": self._rejections(),
            "samples": [self._sample(group) for group in self.steps.samples],
        }

    def gauges(self) -> dict[str, float]:
        last = next(reversed(self.events.history.values()), {})
        pool = self.pool
        return {f"step_{name}": last[name] for name in last if name != "step"} | {
            "members": len(pool.members),
            "workers": len(pool.workers()),
            "policy": self.heads.current.newest.step,
            "slashed": len(pool.banned),
            "waiting_groups": self.jobs.groups,
        }

    def _timeline(self) -> list[tuple[str, int, float, float]]:
        timeline, now = self.timeline, time.monotonic()
        for step, policy in list(self.steps.policies.items())[-32:]:
            if asked := self.catalog.last_asked(policy.manifest):
                timeline.extend("broadcast", step - 1, asked)
        return [(*name, start - now, end - now) for name, (start, end) in timeline.spans.items()]

    def _policy_of(self, node: dict[str, Any]) -> int | None:
        """The newest that it has reported, or has made a submission with."""
        steps = [self.steps.policy_step(s) for s in self.steps.filled_by(node["key"])]
        if "policy" in node["metrics"]:
            steps.append(node["metrics"]["policy"])
        return max(steps, default=None)

    def _rejections(self) -> list[dict[str, Any]]:
        found: list[dict[str, Any]] = []
        for key, member in self.pool.members.items():
            who = {"name": member.heartbeat.name, "key": key}
            if member.slashed:
                evidence = f"evidence/{key}.evidence" if member.evidence else None
                found.append(
                    who | {"outcome": "slashed", "reason": member.slashed, "evidence": evidence}
                )
            else:
                doubts = [r for r in member.receipts.values() if r.outcome == "inconclusive"]
                found += [who | {"outcome": r.outcome, "reason": r.reason} for r in doubts]
        return sorted(found, key=lambda each: each["outcome"] != "slashed")[:_MAX_REJECTIONS]

    def _sample(self, group: Group) -> dict[str, Any]:
        def text(tokens: tuple[int, ...]) -> str:
            whole = self._tokenizer.decode(list(tokens), skip_special_tokens=False)
            half = _MAX_TEXT // 2
            return str(whole) if len(whole) <= _MAX_TEXT else f"{whole[:half]} […] {whole[-half:]}"

        ranked = sorted(
            zip(group.rewards, group.completions, strict=True), key=lambda each: each[0]
        )
        ends = [{"reward": reward, "text": text(c.tokens)} for reward, c in (ranked[-1], ranked[0])]
        for shown, (_, completion) in zip(ends, (ranked[-1], ranked[0]), strict=True):
            if completion.outcome:
                turns = [
                    {"speaker": speaker, "text": text(tokens)}
                    for turn in completion.turns()
                    for speaker, tokens in zip(("model", "environment"), turn, strict=True)
                    if tokens is not None
                ]
                if (left_out := len(turns) - 2 * _MAX_TURNS) > 0:
                    gap = {"speaker": "", "text": f"[{left_out} more]"}
                    turns[_MAX_TURNS:-_MAX_TURNS] = [gap]
                shown["turns"] = turns
        return {"prompt": text(group.prompt), "completions": ends}
