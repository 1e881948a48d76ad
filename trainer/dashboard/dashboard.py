"""Gathers what the page shows, from the parts of a running trainer."""

import asyncio
import math
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from node import commands
from node.net.heads import Heads
from node.protocol.envelope import Signed
from node.protocol.fields import short
from node.protocol.run import Run, recipe_of
from node.runtime.files import write_atomically
from node.runtime.monitor import Document
from node.transfer.catalog import Catalog
from trainer.config import Config
from trainer.dashboard.news import as_json, news_of
from trainer.dashboard.rejections import rejections
from trainer.dashboard.render import render_page
from trainer.dashboard.samples import Samples
from trainer.diagnosis.bulletin import Bulletin
from trainer.metrics.events import Events
from trainer.metrics.timeline import Timeline
from trainer.pool.jobs import Jobs
from trainer.pool.membership.member import Member
from trainer.pool.membership.members import Pool
from trainer.pool.membership.views import describe_member
from trainer.pool.steps import Steps

_CHARTED = {
    *("step", "reward", "seconds", "delta_bytes", "completion_tokens", "completion_tokens_max"),
    *("truncated", "filtered", "grad_norm", "clip_ratio", "entropy", "kl"),
    *("turns", "tool_calls", "tool_errors", "speedup"),
}
_OF_MEMBERS = ("key", "name", "roles", "state", "trust", "activity")
_COUNTS = ("credit", "accepted", "rejected", "trained_on")
# A node reports its policy with its heartbeat, so it is not held to one that is newer than two.
_REPORT_SECONDS = 30.0


@dataclass
class Dashboard:
    """Serves the page, its state and the gauges. `replay` gives the command for a slash."""

    config: Config
    steps: Steps
    run: Signed[Run]
    heads: Heads
    catalog: Catalog
    pool: Pool
    jobs: Jobs
    timeline: Timeline
    events: Events
    samples: Samples
    replay: Callable[[Member], str | None]
    bulletin: Bulletin

    def __post_init__(self) -> None:
        # After a restart the history may have gone back, and a page must ask for all of it again.
        self._life = secrets.token_hex(8)

    def pages(self) -> dict[str, Document]:
        async def state(query: Mapping[str, str]) -> tuple[str, bytes]:
            after = _number(query, "after") if query.get("life") == self._life else 0
            return as_json(self.state(after))

        async def group(query: Mapping[str, str]) -> tuple[str, bytes]:
            place = (_number(query, "step"), _number(query, "group"))
            return as_json(await asyncio.to_thread(self.samples.group, *place))

        return {"/state": state, "/rollouts": group}

    async def save(self, path: Path) -> None:
        rollouts = await asyncio.to_thread(self.samples.for_saving)
        record = self.state() | {"news": news_of(self.bulletin), "rollouts": rollouts}
        record["rollouts_command"] = commands.show_rollouts(short(self.run.digest))
        write_atomically(path, render_page(record))

    def state(self, after: int = 0) -> dict[str, Any]:
        """With the history of the steps `after` that one."""
        head, recipe, history = self.heads.current, recipe_of(self.run), self.events.history
        size = 2 * recipe.model.parameters
        return {
            "version": 3,
            "life": self._life,
            "run": self.run.digest,
            "name": self.run.body.name,
            "model": recipe.model.name,
            "step": max(history, default=head.newest.step),
            "steps": self.config.steps,
            "after": after,
            "history": [_charted(history[step]) for step in sorted(history) if step > after],
            "accuracy": sorted(self.events.accuracy.items()),
            "warnings": list(self.events.warnings),
            "timeline": self._timeline(),
            "checkpoint_bytes": size,
            "policy": head.newest.step,
            "slashed": len(self.pool.banned),
            "nodes": self._members(),
            "shares": [asdict(each) for each in self.events.shares()],
            "rejections": rejections(self.pool, self.replay),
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
        spans = timeline.spans.items()
        return [(phase, step + 1, start - now, end - now) for (phase, step), (start, end) in spans]

    def _members(self) -> list[dict[str, Any]]:
        due, newest, shown = self._policy_due(), self.heads.current.newest.step, []
        for key in self.pool.members:
            node = describe_member(self.pool, key)
            policy = self._policy_of(node)
            lags = node["state"] == "alive" and policy is not None and policy < due
            behind = newest - (policy or 0) if lags else 0
            told = {name: node[name] for name in (*_OF_MEMBERS, *_COUNTS)}
            shown.append(told | {"policy": policy, "behind": behind})
        return sorted(
            shown, key=lambda node: (node["state"] in ("dead", "declined"), -node["credit"])
        )

    def _policy_due(self) -> int:
        """The oldest that a node would have reported by now if it kept up."""
        step, seconds, history = self.heads.current.newest.step, 0.0, self.events.history
        while step in history and seconds < _REPORT_SECONDS:
            step, seconds = step - 1, seconds + history[step].get("seconds", 0.0)
        return step - self.config.training.async_level

    def _policy_of(self, node: dict[str, Any]) -> int | None:
        """The newest that it has reported, or has made a submission with."""
        steps = [self.steps.policy_step(s) for s in self.steps.filled_by(node["key"])]
        if "policy" in node["metrics"]:
            steps.append(node["metrics"]["policy"])
        return min(max(steps), self.heads.current.newest.step) if steps else None


def _charted(metrics: dict[str, float]) -> dict[str, float]:
    """JSON has no number that is not finite."""
    return {
        name: value
        for name, value in metrics.items()
        if (name in _CHARTED or name.startswith("rewards/")) and math.isfinite(value)
    }


def _number(query: Mapping[str, str], name: str) -> int:
    text = query.get(name, "")
    return int(text) if text.isascii() and text.isdigit() and len(text) < 12 else 0
