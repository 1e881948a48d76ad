"""`intellect-trainer try`: a few of a run's groups, made and graded on this machine alone."""

import asyncio
import json
import random
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from node.cli.command import JsonOption, require_compute, takes
from node.cli.options import AllowCodeOption, EngineOptions, PluginOption
from node.protocol.assignments import TaskPages
from node.protocol.findings import Check
from node.protocol.tasks import Task
from node.runtime.child import Child
from node.runtime.output import emit, quoted
from node.runtime.scratch import ScratchFolder
from trainer.config import BUILT_IN_TASKS, Config, SourceConfig, load_config
from trainer.learner.launch import start_sampler
from trainer.rewards.offline import Sampled
from trainer.rewards.scorer import Scorer, Scores
from trainer.tasks.environments import owners_capabilities
from trainer.tasks.prepared import Tasks, answers_beside, reader_of
from trainer.tasks.rewards import GradingSpec


@takes("computing", EngineOptions)
def try_config(
    path: Annotated[Path, typer.Argument(metavar="RUN.toml")],
    computing: EngineOptions,
    prompts: Annotated[int, typer.Option(min=1, max=256, metavar="N")] = 3,
    samples: Annotated[
        int | None, typer.Option(min=1, max=256, metavar="N", help="Default: the group size.")
    ] = None,
    allow_code: AllowCodeOption = False,
    plugin: PluginOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show a few prompts as the model gets them, its completions and their rewards. No swarm."""
    require_compute("try")
    config = load_config(path)
    capabilities = owners_capabilities(config.tasks.sources, allow_code, plugin)
    with Child(start_sampler, config, computing.choose_engine(), capabilities, spins=True) as child:
        with ScratchFolder() as folder:
            pages = folder / "pages"
            tasks = child.remote.prepare(pages)
            drawn = asyncio.run(_draw(tasks, pages, prompts, random.Random(config.seed)))
        for line in tasks.summary():
            emit(as_json, line, event="tasks", note=line)
        sampling = replace(tasks.sampling, group_size=samples or tasks.sampling.group_size)
        groups = [*filter(None, child.remote.complete([task for _, task in drawn], sampling))]
    # Where workers grade, a task has one grader, and its source in the config is not kept.
    drawn = [(task.episode.grader if task.episode else grader, task) for grader, task in drawn]
    graders = list(dict.fromkeys(grader for grader, _ in drawn))
    sources = config.tasks.sources if tasks.answers else [SourceConfig(reward=g) for g in graders]
    found = []
    with closing(Scorer(sources, capabilities, config.grading)) as scorer:
        for (grader, task), group in zip(drawn, groups, strict=True):
            key = GradingSpec.within(grader, task, graders.index(grader))
            found.append(group.scores(scorer, key, config.steps))
            _show(key.place, group, found[-1], as_json)
    for warning in _warnings(config, sampling.max_tokens, groups, found):
        emit(as_json, f"warning: {warning}", event="warning", warning=warning)


async def _draw(
    tasks: Tasks, pages: Path, count: int, rng: random.Random
) -> list[tuple[str, Task]]:
    """From each source in turn, each with its grader's name."""
    folder, sources = (
        (answers_beside(pages), tasks.answers) if tasks.answers else (pages, tasks.sources)
    )

    numbers = [rng.sample(range(each.count), min(count, each.count)) for each in sources]
    places = [
        (s, own[n])
        for n in range(count)
        for s, own in zip(sources, numbers, strict=True)
        if own[n:]
    ]
    reader, targets = TaskPages(reader_of(folder)), tasks.targets or (None,)
    return [
        (source.reward, (await reader.task(source, number)).asking_for(rng.choice(targets)))
        for source, number in places[:count]
    ]


def _show(place: str, group: Sampled, scores: Scores, as_json: bool) -> None:
    reply = scores.reply
    completions: list[dict[str, object]] = [
        {
            "text": text,
            "tokens": len(group.tokens[n]),
            "truncated": group.are_cut_off[n],
            "reward": scores.totals[n],
            "parts": {name: part[n] for name, part in reply.rewards.items()},
            "extras": {name: column[n] for name, column in reply.extras.items() if column[n:]},
        }
        for n, text in enumerate(group.texts)
    ]
    for shown, played in zip(completions, group.episodes, strict=False):
        shown["messages"] = played.messages
    if as_json:
        fields = {"place": place, "prompt": group.prompt, "logged": dict(reply.metrics)}
        emit(True, "", event="group", **fields, completions=completions)
        return
    lines = ["", f"Prompt{f' ({place})' * bool(place)}:", *quoted(group.prompt)]
    for n, text in enumerate(group.texts):
        parts = [f"{name} {_number(part[n])}" for name, part in reply.rewards.items()]
        parts += [f"{name}: {column[n]}" for name, column in reply.extras.items() if column[n:]]
        length = f"{len(group.tokens[n])} tokens{', truncated' * group.are_cut_off[n]}"
        lines.append(f"Reward {_number(scores.totals[n])} ({', '.join(parts)}), {length}:")
        for message in group.episodes[n].messages if group.episodes else ():
            lines += _lines_of(message)
        lines += [] if group.episodes else quoted(text)
    for line in (*lines, *(f"Logged: {name} {value:g}" for name, value in reply.metrics)):
        emit(False, line)


def _lines_of(message: dict[str, Any]) -> Iterator[str]:
    role, calls = message["role"], message.get("tool_calls", ())
    if thinking := message.get("reasoning_content"):
        yield from (f"  {role} thinks:", *quoted(thinking))
    if message["content"] or not calls:
        yield from (f"  {role}:", *quoted(message["content"]))
    for call in calls:
        yield from (f"  {role} calls:", *quoted(json.dumps(call["function"], ensure_ascii=False)))


def _number(reward: float | None) -> str:
    return "None" if reward is None else f"{reward:g}"


def _warnings(
    config: Config, max_tokens: int, groups: list[Sampled], found: list[Scores]
) -> Iterator[str]:
    if not any(each.for_training for each in found):
        yield "no signal: no completion got a score, as the reward gave only None or NaN"
    elif all(len({*each.for_training}) <= 1 for each in found):
        yield "no signal: within each group the rewards are equal, so none would be trained on"
    is_meant = all(source.source in BUILT_IN_TASKS for source in config.tasks.sources)
    if not is_meant and all(all(group.are_cut_off) for group in groups):
        others = ", or at max_turns or max_turn_tokens" * any(each.episodes for each in groups)
        limit = f"sampling.max_tokens = {max_tokens}{others}"
        yield f"all completions are truncated at {limit}; raise it"
    for name in dict.fromkeys(name for each in found for name in each.reply.rewards):
        values = {value for each in found for value in each.reply.rewards.get(name, ())}
        if (
            len(values) == 1
            and name != Check.ENVIRONMENT
            and any(len(each.reply.rewards) > 1 for each in found)
        ):
            yield f"the reward {name} is always {_number(values.pop())}, so it changes nothing"
    if timed_out := sum(sum(each.timed_out) for each in found):
        yield f"the grader ran out of time on {timed_out} completions, which score 0"
