"""Sampling a model on this machine alone, for `filter` and `eval`. Runs in a child."""

import random
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec.structs import replace

from node.compute.generator import Generator
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.errors import UserError
from node.protocol.run import Recipe, precision_keys
from node.protocol.tasks import Assignment
from node.rewards.abilities import Abilities
from node.rewards.grading import Graders
from node.runtime.watchdog import patiently
from trainer.config import Config
from trainer.learner.precision import choose_precision
from trainer.learner.starting_model import StartingModel
from trainer.tasks.problem import Problem, ProblemSet
from trainer.tasks.prompts import sampling_for, tokenise
from trainer.tasks.split import held_out_of


class Sampler:
    """Of `config`, it uses the model, the seed, the precision and the sampling."""

    def __init__(self, config: Config, engine: EngineChoice, abilities: Abilities) -> None:
        self._config = config
        self._abilities = abilities
        self._starting = starting = StartingModel(config.model, config.seed)
        with TemporaryDirectory() as folder:
            model = starting.describe(Path(folder))
        sampling = sampling_for(config, [ProblemSet(())], starting)
        room = starting.context - sampling.max_tokens
        recipe = Recipe(
            model,
            sampling=sampling,
            sources=(),
            longest_prompt=room,
            **precision_keys(choose_precision(config.precision)),
        )
        self._policy = LoadedPolicy(recipe, engine)
        self._generator = Generator(self._policy, Graders(abilities))

    @patiently()
    def held_out(self, problems: list[Problem], count: int) -> list[Problem]:
        """Those that a run of this seed, on this source alone and with no targets, holds out."""
        return held_out_of(tokenise(problems, self._starting.tokenizer), count, self._config.seed)

    def rewards(
        self, some: ProblemSet, first: int, samples: int, temperature: float
    ) -> list[Sequence[float] | None]:
        """For each problem, or None if its prompt is too long. `first` numbers the first."""
        sampling = sampling_for(self._config, [some], self._starting)
        sampling = replace(sampling, group_size=samples, temperature=temperature)
        work, count = [], 0
        for count, (problem, task) in enumerate(
            tokenise(some.problems, self._starting.tokenizer), 1
        ):
            if problem.grader == "code" and not self._abilities.code:
                raise UserError("the tasks include code; pass --allow-code")
            if len(task.prompt) + sampling.max_tokens <= self._starting.context:
                rng = random.Random(f"{self._config.seed} {first + count}")
                seeds = tuple(rng.getrandbits(63) for _ in range(samples))
                work.append(Assignment(0, count, task, problem.grader, seeds))
        self._policy.expect_prompts(max((len(each.task.prompt) for each in work), default=0))
        groups = self._generator.make_groups(self._starting.folder, work, sampling)
        found = {group.slot: group.rewards for group in groups}
        return [found.get(number) for number in range(1, count + 1)]
