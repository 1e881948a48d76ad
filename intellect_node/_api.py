"""`train`, `evaluate` and `fetch`, which each run a command and read its lines of JSON."""

import hashlib
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tomli_w

from intellect_node._command import Event, flags, run_command
from intellect_node._diagnosis import Diagnosis
from intellect_node._errors import Error
from intellect_node._relay import Relay, Rewards
from intellect_node._scratch import scratch_folder
from intellect_node._tools import TOOLS, Tool, source_of

PathLike = str | os.PathLike[str]
#: A file or a data set by its name; or rows, as in a list or a `datasets.Dataset`; or prompts.
Tasks = PathLike | Iterable[Mapping[str, Any] | str]
_LOOPBACK = "/ip4/127.0.0.1/tcp/0"


@dataclass(frozen=True)
class Result:
    """A run that has ended."""

    #: A dict for each `step` line of `metrics.jsonl`, in order.
    history: list[dict[str, Any]]
    #: The trained model, as a Hugging Face folder.
    model: Path
    #: The held-out reward, by step.
    held_out: dict[int, float]
    #: The run's id, and its folder, which has its rollouts and its best checkpoint.
    run: str
    folder: Path


def train(
    config: Mapping[str, Any] | PathLike,
    rewards: Rewards | None = None,
    local: int = 1,
    home: PathLike | None = None,
    *,
    tasks: Tasks | None = None,
    validation: Tasks | None = None,
    tools: Sequence[Tool] = (),
    friends: bool = False,
    bootstrap: str | Sequence[str] = (),
    listen: str | None = None,
    fresh: bool = False,
    resume: bool = False,
    continue_from: str | None = None,
    plugins: Sequence[str] = (),
    allow_code: bool = False,
    device: str = "auto",
    engine: str = "auto",
    quiet: bool = False,
    on_event: Callable[[Event], None] | None = None,
) -> Result:
    """Trains until the run ends. The same call resumes a run that was interrupted.

    `config` has the keys of a config file, or is the path of one. `rewards` are functions with
    TRL's signature, or a dict of them with their weights, and take the place of the tasks' own.
    `tools` are functions that the model may call. `local` workers run on this machine. Others can
    join with `friends`, a `bootstrap` or a `listen`. `on_event` takes the place of the printing.

    Other settings begin a new run, unless only `steps` has changed or `resume` is given.
    """
    is_open = bool(friends or bootstrap or listen)
    with _workspace(rewards, () if is_open else tools) as (folder, relay):
        changes: dict[str, object] = {}
        if isinstance(config, Mapping):
            config, own_tasks = _write_config(config, folder)
            if tasks is None:
                tasks = own_tasks
        if tasks is not None:
            changes["source"] = _source_of(tasks, folder)
        if validation is not None:
            changes["validation"] = _source_of(validation, folder, "validation")
        if relay and relay.weights:
            changes |= {"rewards": relay.weights, "graded_by": "owner"}
        if tools:
            changes["environment"] = TOOLS
        if tools and is_open:
            plugins = [*plugins, f"{_write_tools(tools, quiet)}:{TOOLS}"]
        options = flags(
            local=local,
            home=home,
            bootstrap=bootstrap,
            listen=listen if is_open else _LOOPBACK,
            fresh=fresh,
            resume=resume,
            continue_from=continue_from,
            plugin=[*plugins, *(relay.plugins if relay else ())],
            allow_code=allow_code,
            device=device,
            engine=engine,
            json=True,
        )

        def show(event: Event) -> None:
            text = None if quiet else _progress(event, is_open)
            if text:
                print(text, flush=True)

        arguments = ["trainer", "start", os.path.abspath(config), *options]
        caller = {"tasks": changes, "keeps_apart": not is_open}
        events = run_command(arguments, quiet, caller, relay, on_event or show)
    ending = next((each for each in events if each.get("event") == "finished"), None)
    if not ending:
        raise Error("the trainer was stopped before the run had ended; the same call resumes it")
    model = Path(ending["model"])
    lines = _surviving(_lines_of(model.with_name("metrics.jsonl")))
    return Result(
        history=[each for each in lines if each["event"] == "step"],
        model=model,
        held_out={e["step"]: e["accuracy"] for e in lines if e["event"] == "evaluation"},
        run=events[0]["run"],
        folder=model.parent,
    )


def diagnose(home: PathLike | None = None) -> Diagnosis:
    """Why the home's run is as fast or as stuck as it is, or else how it ended."""
    (status,) = run_command(["trainer", "status", *flags(home=home, json=True)], quiet=True)
    if not status.get("diagnosis"):
        raise Error(f"no trainer has run in {home}")
    return Diagnosis.of(status["diagnosis"])


def evaluate(
    model: PathLike,
    tasks: Tasks,
    rewards: Rewards | None = None,
    *,
    samples: int = 8,
    max_tokens: int | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    stop: Sequence[str] = (),
    tools: Sequence[Tool] = (),
    seed: int = 0,
    plugins: Sequence[str] = (),
    allow_code: bool = False,
    device: str = "auto",
    engine: str = "auto",
    quiet: bool = False,
) -> dict[str, float]:
    """Samples a model on this machine. Returns `mean_reward`, `pass@1`, `pass@N` and `count`."""
    found = sample_and_grade(
        model,
        tasks,
        rewards,
        tools,
        plugins,
        quiet,
        samples=samples,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        min_p=min_p,
        stop=stop,
        seed=seed,
        allow_code=allow_code,
        device=device,
        engine=engine,
    )
    return {name: each for name, each in found.items() if name not in ("model", "tasks", "samples")}


def sample_and_grade(
    model: PathLike,
    tasks: Tasks,
    rewards: Rewards | None,
    tools: Sequence[Tool],
    plugins: Sequence[str] = (),
    quiet: bool = False,
    **options: object,
) -> Event:
    """The line that `intellect-trainer eval` prints, given these further flags."""
    with _workspace(rewards, tools) as (folder, relay):
        words = flags(
            tasks=_source_of(tasks, folder),
            reward=[f"{name}={weight}" for name, weight in relay.weights.items()] if relay else [],
            environment=TOOLS if tools else None,
            plugin=[*plugins, *(relay.plugins if relay else ())],
            json=True,
            **options,
        )
        (found,) = run_command(["trainer", "eval", os.fspath(model), *words], quiet, None, relay)
    return found


def fetch(
    run: str,
    out: PathLike,
    *,
    bootstrap: str | Sequence[str] = (),
    ticket: str | None = None,
    step: int | None = None,
    home: PathLike | None = None,
    quiet: bool = False,
) -> Path:
    """Downloads a policy of a run that is going on, the newest by default, as the folder `out`.

    A private run needs a `ticket`, which also says where its owner is.
    """
    options = flags(out=out, bootstrap=bootstrap, step=step, home=home, json=True)
    (found,) = run_command(["node", "fetch", run, *options], quiet, ticket=ticket)
    return Path(found["out"])


@contextmanager
def _workspace(
    rewards: Rewards | None, tools: Sequence[Tool]
) -> Iterator[tuple[Path, Relay | None]]:
    with scratch_folder() as folder:
        if rewards is None and not tools:
            yield folder, None
        else:
            given = [rewards] if callable(rewards) or isinstance(rewards, str) else rewards
            with closing(Relay(given or (), folder, tools)) as relay:
                yield folder, relay


def _write_tools(tools: Sequence[Tool], quiet: bool) -> Path:
    """Into the current folder, under a name that no file with other contents has."""
    source = source_of(tools).encode()
    path = Path(f"tools_{hashlib.sha256(source).hexdigest()[:8]}.py").absolute()
    with scratch_folder(path.parent) as folder:
        (folder / path.name).write_bytes(source)
        (folder / path.name).replace(path)
    if not quiet:
        print(f"Friends need the tools too. Read {path}, and send it with the line.", flush=True)
    return path


def _write_config(config: Mapping[str, Any], folder: Path) -> tuple[Path, Tasks | None]:
    """Writes the config as a file.

    Tasks that are no table of keys are returned, and not written.
    """
    table = dict(config)
    if table.get("output_dir"):
        table["output_dir"] = _absolute(table["output_dir"])
    if "{{" not in str(table.get("chat_template") or "{{"):
        table["chat_template"] = _absolute(table["chat_template"])
    if isinstance(table.get("lora"), Mapping) and table["lora"].get("adapter"):
        table["lora"] = {**table["lora"], "adapter": _absolute(table["lora"]["adapter"])}
    tasks = None
    if not isinstance(table.setdefault("tasks", {}), Mapping):
        tasks = table["tasks"]
        table["tasks"] = {}
    elif not isinstance(table["tasks"].get("source", ""), str):
        keys = dict(table["tasks"])
        tasks = keys.pop("source")
        table["tasks"] = keys
    try:
        path = folder / "config"
        path.write_text(tomli_w.dumps(_plain(table)), "utf-8")
    except TypeError as error:
        raise Error(f"the config has a value that no config file could hold: {error}") from error
    return path, tasks


def _absolute(path: PathLike) -> str:
    """The config's file lies in a temporary folder, from which no path of the caller's starts."""
    return os.path.abspath(os.path.expanduser(path))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(each) for key, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value


def _source_of(tasks: Tasks, folder: Path, name: str = "tasks") -> str:
    if isinstance(tasks, str | os.PathLike):
        return os.path.abspath(tasks) if os.path.exists(tasks) else os.fspath(tasks)
    if isinstance(tasks, Mapping) or hasattr(tasks, "iterrows"):
        raise Error("tasks must be rows: pass one split of a data set, or a table's records")
    path = folder / f"{name}.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for number, row in enumerate(tasks, 1):
            try:
                cells = {"prompt": row} if isinstance(row, str) else dict(row)
                print(json.dumps(cells, default=_as_json), file=file)
            except (TypeError, ValueError) as error:
                raise Error(
                    f"task {number} is not text or a dict of plain values: {error}"
                ) from error
    return str(path)


def _as_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}")


def _lines_of(metrics: Path) -> Iterator[Event]:
    """The events in `metrics.jsonl`. The trainer has warned of any line that is damaged."""
    for line in metrics.read_bytes().splitlines():
        with suppress(ValueError):
            event = json.loads(line)
            if isinstance(event, dict) and "event" in event:
                yield event


def _surviving(lines: Iterable[Event]) -> list[Event]:
    """The lines, less those of steps that were abandoned when the run went back to a save."""
    kept: list[Event] = []
    reached = math.inf
    for line in reversed(list(lines)):
        if line["event"] == "finished":
            reached = min(reached, line.get("steps", reached))
        elif line.get("step", 0) <= reached:
            kept.append(line)
            if line["event"] == "step":
                reached = line["step"] - 1
    return kept[::-1]


def _progress(event: Event, is_open: bool) -> str | None:
    match event.get("event"):
        case None:
            text = f"Run {event['run'][:8]}. Dashboard: {event['dashboard']}"
            if is_open:
                text += f"\nA friend can join with: {event['join']}"
            return text
        case "step":
            return f"step {event['step']}: reward {event['reward']:.3f}, {event['seconds']:.1f} s"
        case "evaluation":
            return f"step {event['step']}: held-out reward {event['accuracy']:.3f}"
        case "warning":
            return f"step {event['step']}: {event['warning']}"
        case "finished":
            return f"Finished: {event['reason']}. The model is in {event['model']}"
    return None
