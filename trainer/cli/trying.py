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
from node.protocol.tasks import Task
from node.rewards.calling import TrainerState
from node.rewards.inputs import GradingSpec
from node.rewards.rewards import ENV_PART, Scores
from node.runtime.child import Child
from node.runtime.output import emit, quoted
from node.runtime.scratch import ScratchFolder
from trainer.config import BUILT_IN_TASKS, Config
from trainer.config_loading import load_config
from trainer.run.launch import start_sampler
from trainer.tasks.environments import owners_capabilities
from trainer.tasks.prepared import Tasks, answers_beside, reader_of
from trainer.tasks.rewards import owners_rewards
from trainer.tasks.sampled import Sampled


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
    # Where workers grade, each task names its own grader, and the config has no more say.
    sources = config.tasks.sources if tasks.answers else ()
    found = []
    with closing(owners_rewards(sources, capabilities, config.grading)) as rewards:
        for (grader, task), sampled in zip(drawn, groups, strict=True):
            spec = GradingSpec.of_task(task, grader)
            scores = rewards.score(spec, sampled.group, TrainerState(0, config.steps))
            found.append(scores)
            if as_json:
                _emit_group(spec.place, sampled, scores)
            else:
                _print_group(spec.place, sampled, scores)
    for warning in _warnings(config, sampling.max_tokens, groups, found):
        emit(as_json, f"warning: {warning}", event="warning", warning=warning)


async def _draw(
    tasks: Tasks, pages: Path, count: int, rng: random.Random
) -> list[tuple[str, Task]]:
    """Some tasks from each source in turn, each with its grader's name."""
    sources = tasks.answers or tasks.sources
    reader = TaskPages(reader_of(answers_beside(pages) if tasks.answers else pages))
    numbers = [rng.sample(range(each.count), min(count, each.count)) for each in sources]
    places = [
        (source, own[turn])
        for turn in range(count)
        for source, own in zip(sources, numbers, strict=True)
        if turn < len(own)
    ]
    targets = tasks.targets or (None,)
    return [
        (source.reward, (await reader.task(source, number)).asking_for(rng.choice(targets)))
        for source, number in places[:count]
    ]


def _emit_group(place: str, sampled: Sampled, scores: Scores) -> None:
    group = sampled.group
    completions = []
    for sample, text in enumerate(group.texts):
        shown: dict[str, object] = {
            "text": text,
            "tokens": len(group.tokens[sample]),
            "truncated": sampled.are_cut_off[sample],
            "reward": scores.totals[sample],
            "parts": scores.result.parts_of(sample),
            "extras": scores.result.extras_of(sample),
        }
        if group.messages:
            shown["messages"] = group.messages[sample]
        completions.append(shown)
    emit(
        True,
        "",
        event="group",
        place=place,
        prompt=sampled.prompt,
        logged=dict(scores.result.metrics),
        completions=completions,
    )


def _print_group(place: str, sampled: Sampled, scores: Scores) -> None:
    group = sampled.group
    result = scores.result
    lines = ["", f"Prompt ({place}):" if place else "Prompt:", *quoted(sampled.prompt)]
    for sample, text in enumerate(group.texts):
        parts = [f"{name} {_number(score)}" for name, score in result.parts_of(sample).items()]
        parts += [f"{name}: {value}" for name, value in result.extras_of(sample).items()]
        length = f"{len(group.tokens[sample])} tokens"
        if sampled.are_cut_off[sample]:
            length += ", truncated"
        lines.append(f"Reward {_number(scores.totals[sample])} ({', '.join(parts)}), {length}:")
        if group.messages:
            for message in group.messages[sample]:
                lines += _lines_of(message)
        else:
            lines += quoted(text)
    lines += [f"Logged: {name} {value:g}" for name, value in result.metrics]
    for line in lines:
        emit(False, line)


def _lines_of(message: dict[str, Any]) -> Iterator[str]:
    role = message["role"]
    calls = message.get("tool_calls", ())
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
        limit = f"sampling.max_tokens = {max_tokens}"
        if any(each.group.outcomes for each in groups):
            limit += ", or at max_turns or max_turn_tokens"
        yield f"all completions are truncated at {limit}; raise it"
    has_several_parts = any(len(each.result.parts) > 1 for each in found)
    for name in dict.fromkeys(name for each in found for name in each.result.parts):
        values = {value for each in found for value in each.result.parts.get(name, ())}
        if len(values) == 1 and name != ENV_PART and has_several_parts:
            yield f"the reward {name} is always {_number(values.pop())}, so it changes nothing"
    if timed_out := sum(sum(each.timed_out) for each in found):
        yield f"the grader ran out of time on {timed_out} completions, which score 0"
