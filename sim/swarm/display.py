"""A simulated run on the screen: a live table on a terminal, plain lines anywhere else."""

import json
import sys
from typing import Any

from rich import box
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from node.runtime.output import printable
from sim.swarm.progress import RunProgress

_BARS = "▁▂▃▄▅▆▇█"
# Without a live table, this is how often each node's activity is printed.
_ROLL_CALL_SECONDS = 20.0


class Display:
    """Shows the run as it goes, and its report at the end."""

    def __init__(self, progress: RunProgress, as_json: bool) -> None:
        self._progress = progress
        self._as_json = as_json
        self._console = Console(highlight=False, width=None if sys.stdout.isatty() else 200)
        self._next_roll_call = _ROLL_CALL_SECONDS / 2
        self._live: Live | None = None
        if self._console.is_terminal and not as_json:
            self._live = Live(console=self._console, auto_refresh=False, transient=True)

    def __enter__(self) -> "Display":
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def refresh(self) -> None:
        if self._live:
            self._live.update(self._overview(), refresh=True)
        elif not self._as_json and self._progress.seconds >= self._next_roll_call:
            self._next_roll_call = self._progress.seconds + _ROLL_CALL_SECONDS
            for name, _, activity in self._activities():
                self._say(f"  {name}: {activity}")

    def show(self, event: dict[str, Any]) -> None:
        """Shows one of the trainer's lines."""
        if self._as_json:
            print(json.dumps(event), flush=True)
            return
        match event.get("event"):
            case None:
                self._say(f"run {event['run']} is announced")
                self._say(f"dashboard: {event['dashboard']}")
            case "staged":
                self._say(event["what"])
            case "evaluation":
                self._say(f"step {event['step']}: held-out accuracy {event['accuracy']:.2f}")
            case "slashed":
                self._say(f"{event['name']} is slashed: {event['reason']}")
            case "resumed":
                self._say(f"the trainer was killed, and has resumed at step {event['step']}")
            case "warning":
                self._say(f"step {event['step']}: {event['warning']}")
            case "step" if not self._live:
                self._say(f"step {event['step']}: reward {event['reward']:.2f}")

    def summarise(self, report: dict[str, Any]) -> None:
        if self._as_json:
            print(json.dumps({"event": "report", **report}), flush=True)
            return
        table = _table("node", "role", "behaviour", "accepted", "rejected", "trained on", "slashed")
        for node in report["nodes"]:
            names = ("name", "role", "behaviour", "accepted", "rejected", "trained_on")
            cells = [str(node[name]) for name in names]
            cells.append("yes" if node["slashed"] else "no")
            table.add_row(*map(_text, cells), style="red" if node["slashed"] else None)
        self._console.print(table)
        for node in report["nodes"]:
            if node["fault"]:
                print(printable(f"{node['name']} was found faulty: {node['fault']}."))
            elif node["gradient_tokens"]:
                print(f"{node['name']} gave the gradients of {node['gradient_tokens']} tokens.")
        print(f"{report['steps']} steps in {report['seconds']:.0f} s: {report['ended_because']}.")
        if None not in (report["eval_before"], report["eval_after"]):
            print(f"Held-out accuracy: {report['eval_before']:.2f} -> {report['eval_after']:.2f}")
        print(f"Dashboard, saved: {printable(report['dashboard'])}")
        if report["final_adapter"]:
            print(f"Trained adapter: {printable(report['final_adapter'])}")
        print(f"Trained model: {printable(report['final_model'])}")

    def _say(self, text: str) -> None:
        line = f"[{self._progress.seconds:4.0f} s] {text}"
        if self._live:
            self._console.print(_text(line), soft_wrap=True)
        else:  # On a closed pipe, rich would exit from inside the event loop.
            print(printable(line), flush=True)

    def _activities(self) -> list[tuple[str, str, str]]:
        progress = self._progress
        rows: list[tuple[str, str, str]] = []
        for spec in progress.scenario.nodes:
            status = progress.statuses.get(spec.name)
            activity = status.activity if status else "starting"
            role = status.roles[0] if status and status.roles else spec.role
            rows.append((spec.name, role, "slashed" if spec.name in progress.slashed else activity))
        return rows

    def _overview(self) -> RenderableType:
        progress = self._progress
        config = self._progress.scenario.config
        rewards = [step["reward"] for step in progress.steps]
        headline = f"step {len(rewards)}/{config.steps}   {progress.seconds:.0f} s"
        if rewards:
            headline += f"   reward {rewards[-1]:.2f} {sparkline(rewards[-30:])}"
        if progress.accuracy:
            headline += f"   held-out {progress.accuracy[max(progress.accuracy)]:.2f}"
        table = _table("node", "role", "doing")
        training = f"on step {len(rewards) + 1}" if progress.run else f"loading {config.model}"
        for row in [("trainer", "trainer", training), *self._activities()]:
            table.add_row(*map(_text, row), style="red" if row[0] in progress.slashed else None)
        return Group(Text(), Text(headline, style="bold"), Text(progress.dashboard), table)


def sparkline(values: list[float]) -> str:
    """A bar for each value, on a scale from 0 to 1, or further for a plug-in's rewards."""
    low = min(0, *values)
    high = max(1, *values)
    return "".join(_BARS[min(7, int(8 * (each - low) / (high - low)))] for each in values)


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, padding=0, show_edge=False)


def _text(text: str) -> Text:
    return Text(printable(text))
