"""`intellect-trainer filter` and `eval`: work on a model with no swarm."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.structs import replace as replace_field

from node.cli.command import JsonOption, make_folder, require_compute, takes
from node.cli.options import AllowCodeOption, EngineOptions
from node.engines.choice import EngineChoice
from node.errors import GaveUp, UserError
from node.rewards.calling import TrainerState
from node.rewards.capabilities import Capabilities
from node.rewards.rewards import Rewards, Scores
from node.runtime.child import Child
from node.runtime.output import emit, print_table
from trainer.cli import filtering
from trainer.cli.tasks import SourceArgument, SourceOptions
from trainer.config import GradingConfig, SamplingConfig
from trainer.config_loading import config_from
from trainer.run.launch import start_sampler
from trainer.tasks.problem import Problem, ProblemSet
from trainer.tasks.rewards import owners_rewards
from trainer.tasks.sampled import Sampled
from trainer.tasks.sources import load_problems, read_source
from trainer.toml_tables import convert

if TYPE_CHECKING:
    from trainer.run.offline import Sampler

_EVAL_BATCH = 64
_GRADING = GradingConfig()

log = logging.getLogger(__name__)

Scored = tuple[Sampled, Scores]


@dataclass(frozen=True)
class SamplingOptions(EngineOptions):
    """How to sample a model."""

    samples: Annotated[int, typer.Option(min=1, max=256, metavar="N", help="For each task.")] = 8
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N")] = None
    max_turns: Annotated[int | None, typer.Option(min=1, metavar="N", help="Of an episode.")] = None
    max_turn_tokens: Annotated[int | None, typer.Option(min=1, metavar="N")] = None
    temperature: Annotated[
        float, typer.Option(min=0, max=100, metavar="T", help="0 is greedy.")
    ] = 1.0
    top_k: Annotated[int, typer.Option(min=0, metavar="K", help="0 is all.")] = 0
    top_p: Annotated[float, typer.Option(min=0, max=1, metavar="P")] = 1.0
    min_p: Annotated[float, typer.Option(min=0, max=1, metavar="P")] = 0.0
    stop: Annotated[list[str] | None, typer.Option(metavar="TEXT", help="Repeatable.")] = None
    chat_template: Annotated[
        str | None, typer.Option(metavar="FILE", help="In the place of the model's own.")
    ] = None
    precision: Annotated[str, typer.Option(metavar="auto|fp32|fp16|bf16")] = "auto"
    seed: Annotated[int, typer.Option(min=0, metavar="N")] = 0
    allow_code: AllowCodeOption = False

    def sampler(self, model: str, capabilities: Capabilities) -> "Child[Sampler]":
        require_compute("sampling a model")
        table = {"model": model, "seed": self.seed, "steps": 1, "tasks": {"source": "tiny"}}
        table |= {"chat_template": self.chat_template, "precision": self.precision}
        config = config_from(table, Path("options"))
        limits = {"max_tokens": self.max_tokens, "max_turn_tokens": self.max_turn_tokens}
        rules = limits | {"max_turns": self.max_turns} | self.candidates_and_stops
        config = replace_field(config, sampling=convert(rules, SamplingConfig, Path("options")))
        return Child(start_sampler, config, self._engine, capabilities, spins=True)

    @property
    def candidates_and_stops(self) -> dict[str, object]:
        """Those of the keys that are set."""
        given = {"top_k": self.top_k, "top_p": self.top_p, "min_p": self.min_p}
        usual = SamplingConfig()
        found: dict[str, object] = {k: v for k, v in given.items() if v != getattr(usual, k)}
        return found | ({"stop": self.stop} if self.stop else {})

    def scores(
        self,
        sampler: "Sampler",
        rewards: Rewards,
        some: ProblemSet,
        first: int,
        seen: list[Scored] | None = None,
    ) -> list[Sequence[float] | None]:
        """For each problem, the scores that its samples got, or None if its prompt is too long.

        `first` numbers the first problem. `seen` gets each group, with all its scores.
        """

        def totals(problem: Problem, sampled: Sampled | None) -> Sequence[float] | None:
            if not sampled:
                return None
            found = rewards.score(problem.grading_spec(), sampled.group, TrainerState(0, 1))
            if seen is not None:
                seen.append((sampled, found))
            return [each for each in found.totals if each is not None]

        groups = sampler.sample(some, first, self.samples, self.temperature)
        threads = ThreadPoolExecutor(_GRADING.parallel)
        try:
            return [*threads.map(totals, some.problems, groups)]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)  # Closing `rewards` ends them.

    @cached_property
    def _engine(self) -> EngineChoice:
        """Chosen once, since the cards have other numbers afterwards."""
        return self.choose_engine()


@takes("source_options", SourceOptions)
@takes("sampling_options", SamplingOptions)
def filter_tasks(
    source_options: SourceOptions,
    sampling_options: SamplingOptions,
    name: SourceArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="Gets the kept rows, as JSONL.")],
    model: Annotated[str | None, typer.Option(help="Measure by sampling this model.")] = None,
    column: Annotated[
        str | None, typer.Option(help="Or read solve rates from this column.")
    ] = None,
    low: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE")] = 0.125,
    high: Annotated[float, typer.Option(min=0, max=1, metavar="SHARE")] = 0.5,
    as_json: JsonOption = False,
) -> None:
    """Keep the tasks that are solved in --low to --high of samples. The same command resumes."""
    if (model is None) == (column is None) or not low <= high:
        raise UserError("filter takes either --model or --column, and a --low up to --high")
    if out.is_dir() or out.resolve() == Path(name).expanduser().resolve():
        raise UserError(f"--out must be another file than the tasks, and not a folder: {out}")
    make_folder(out.parent)
    source = source_options.source(name)
    capabilities = source_options.capabilities(sampling_options.allow_code, name)
    tasks = read_source(source, sampling_options.seed, capabilities)
    if model is None:
        rated = filtering.rates_from_column(tasks, column or "")
        counts = filtering.write_kept(rated, low, high, out)
    else:
        rewards = owners_rewards([source], capabilities, _GRADING)
        with closing(rewards), sampling_options.sampler(model, capabilities) as child:

            def sample(problems: list[Problem], first: int) -> list[Sequence[float] | None]:
                some = ProblemSet(problems, has_episodes=bool(source.environment_name))
                return sampling_options.scores(child.remote, rewards, some, first)

            journal = out.with_name(f"{out.name}.progress")
            drawn = (
                sampling_options.seed,
                sampling_options.samples,
                sampling_options.max_tokens,
                sampling_options.temperature,
            )
            turns = (sampling_options.max_turns, sampling_options.max_turn_tokens)
            settings: tuple[object, ...] = (child.remote.digest(), rewards.versions(), drawn, turns)
            settings += tuple(sampling_options.candidates_and_stops.items())
            rated = filtering.rates_from_model(tasks, sample, settings, journal)
            counts = filtering.write_kept(rated, low, high, out)
    text = ", ".join(f"{count} {kind.replace('_', ' ')}" for kind, count in counts.items())
    emit(as_json, f"Wrote {out}: {text}", out=str(out), **counts)


@takes("source_options", SourceOptions)
@takes("sampling_options", SamplingOptions)
def evaluate(
    source_options: SourceOptions,
    sampling_options: SamplingOptions,
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL...", help="The starting model, then trained ones.")
    ],
    sets: Annotated[list[str], typer.Option("--tasks", metavar="SOURCE", help="Repeatable.")],
    ks: Annotated[
        list[int] | None, typer.Option("-k", "--k", min=1, help="Default: 1 and --samples.")
    ] = None,
    held_out: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Only the N that a run would hold out.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Measure pass@k and the mean reward of each model on each set of tasks, side by side."""
    from trainer.grading import metrics_of
    from trainer.pool.group_metrics import GroupMetrics

    ks = sorted({*(ks or (1, sampling_options.samples))})
    if max(ks) > sampling_options.samples:
        raise UserError(f"-k cannot be above --samples, which is {sampling_options.samples}")
    capabilities = source_options.capabilities(sampling_options.allow_code, *sets)
    source = source_options.source(sets[0], sets)
    loaded = {}
    for name in sets:
        found = load_problems(
            source_options.source(name, sets), sampling_options.seed, capabilities, by_owner=True
        )
        loaded[name] = replace(found, problems=list(found.problems))
    scores: dict[tuple[str, str], list[float]] = {}
    for number, model in enumerate(models):
        rewards = owners_rewards([source], capabilities, _GRADING)
        with closing(rewards), sampling_options.sampler(model, capabilities) as child:
            for name in loaded:
                problems = list(loaded[name].problems)
                if held_out and number == 0:
                    problems = child.remote.held_out(problems, held_out)
                    loaded[name] = replace(loaded[name], problems=problems)
                results = []
                details = GroupMetrics()
                for first in range(0, len(problems), _EVAL_BATCH):
                    some = replace(loaded[name], problems=problems[first : first + _EVAL_BATCH])
                    seen: list[Scored] = []
                    results += sampling_options.scores(child.remote, rewards, some, first, seen)
                    for sampled, scored in seen:
                        group = replace(sampled.tokens, rewards=scored.for_training)
                        details.see(group, sampled.are_cut_off, metrics_of(scored, set()))
                figures = _measure(model, name, results, sampling_options.samples, ks, scores)
                if as_json:
                    emit(True, "", model=model, tasks=name, **figures, samples=details.summary())
    if not as_json:
        _print_table(models, scores)


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these samples, drawn without replacement, hold a right one."""
    k = min(k, len(rewards))  # The others have no score.
    return 1 - math.comb(sum(each < 1 for each in rewards), k) / math.comb(len(rewards), k)


def _measure(
    model: str,
    name: str,
    results: list[Sequence[float] | None],
    samples: int,
    ks: list[int],
    scores: dict[tuple[str, str], list[float]],
) -> dict[str, float]:
    sampled = [each for each in results if each is not None]
    if not sampled:
        raise UserError(f"no task of {name} fits the context of {model}; lower --max-tokens")
    if too_long := len(results) - len(sampled):
        log.warning("left out %d tasks of %s whose prompts are too long", too_long, name)
    scored = [each for each in sampled if each]
    if not scored:
        raise GaveUp(f"no sample of {name} got a score, as the reward gave only None or NaN")
    metrics = {f"pass@{k}": fmean(pass_at(k, each) for each in scored) for k in ks}
    metrics["mean_reward"] = fmean(map(fmean, scored))
    if unscored := samples * len(sampled) - sum(map(len, scored)):
        log.warning("left out %d samples of %s by %s that got no score", unscored, name, model)
    counts = {"count": len(scored), "too_long": too_long}
    if unscored:
        counts["unscored"] = unscored
    for what, score in metrics.items():
        scores.setdefault((name, what), []).append(score)
    return counts | metrics


def _print_table(models: list[str], scores: dict[tuple[str, str], list[float]]) -> None:
    rows = [["tasks", "", *models]]
    for (name, what), (first, *others) in scores.items():
        cells = [f"{each:.3f} ({each - first:+.3f})" for each in others]
        rows.append([name, what.replace("_", " "), f"{first:.3f}", *cells])
    print_table(rows)
