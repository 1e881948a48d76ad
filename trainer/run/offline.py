"""Sampling a model on this machine alone, for `filter`, `eval` and `try`. Runs in a child."""

import random
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from node.compute.generator import Generator
from node.compute.grading import decode_with_messages
from node.compute.policy import LoadedPolicy
from node.engines.choice import EngineChoice
from node.errors import UserError
from node.model.precision import choose_precision
from node.protocol.fields import Digest, digest_of, encode
from node.protocol.run import OWNER, Recipe, Sampling
from node.protocol.tasks import Assignment, Task
from node.rewards.capabilities import Capabilities
from node.rewards.grading import Graders
from node.runtime.files import hash_file
from node.runtime.scratch import ScratchFolder
from node.runtime.watchdog import patiently
from trainer.config import Config
from trainer.model.adapter_files import with_its_base
from trainer.model.starting_model import StartingModel
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.prepared import Tasks
from trainer.tasks.problem import Problem, ProblemSet
from trainer.tasks.prompts import tokenise
from trainer.tasks.sampled import Sampled
from trainer.tasks.sampling import sampling_for
from trainer.tasks.sources import load_problems
from trainer.tasks.split import held_out_of


class Sampler:
    """Makes completions of a config's model. It leaves their grading to its caller."""

    def __init__(self, config: Config, engine: EngineChoice, capabilities: Capabilities) -> None:
        self._config = config
        self._capabilities = capabilities
        self._links = ScratchFolder()
        name = with_its_base(config.model, self._links.path)
        starting = StartingModel(name, config.seed).with_chat_template(config.chat_template)
        self._starting = starting
        with ScratchFolder() as folder:
            model = starting.describe(folder)
        self._chat = starting.chat()
        sampling = sampling_for(config, [ProblemSet(())], self._chat, starting.context)
        room = starting.context - sampling.max_tokens
        recipe = Recipe(
            model,
            sampling=sampling,
            sources=(),
            longest_prompt=room,
            precision=choose_precision(config.precision, starting.place),
        )
        self._policy = LoadedPolicy(recipe, engine)
        self._generator = Generator(self._policy, Graders(capabilities))

    @patiently()
    def digest(self) -> Digest:
        """Stands for the model's files, its weights included."""
        weights = [*map(hash_file, sorted(self._starting.folder.glob("*.safetensors")))]
        parts = (self._starting.digest(), weights, self._policy.recipe.precision)
        return digest_of(encode((*parts, *filter(None, [self._config.chat_template]))))

    @patiently()
    def held_out(self, problems: list[Problem], count: int) -> list[Problem]:
        """Those that a run of this seed, on this source alone and with no targets, holds out."""
        tasks = tokenise(problems, self._chat, turns=1)
        return held_out_of(tasks, count, self._config.seed, self._chat.template.is_dated)

    @patiently()
    def prepare(self, pages: Path) -> Tasks:
        """Write the pages of tasks, as for a run of the config."""
        config = self._config
        capabilities = self._capabilities
        by_owner = config.tasks.graded_by != "worker"
        sets = [load_problems(s, config.seed, capabilities, by_owner) for s in config.tasks.sources]
        return prepare_tasks(config, sets, self._chat, self._starting.context, capabilities, pages)

    def sample(
        self, some: ProblemSet, first: int, samples: int, temperature: float
    ) -> list[Sampled | None]:
        """Each problem's completions, or None if its prompt is too long. `first` seeds them."""
        sampling = sampling_for(self._config, [some], self._chat, self._starting.context)
        sampling = replace(sampling, group_size=samples, temperature=temperature)
        pairs = tokenise(some.problems, self._chat, turns=sampling.turns)
        problems, tasks = zip(*pairs, strict=True)
        if not self._capabilities.code and any(each.grader == "code" for each in problems):
            raise UserError("the tasks include code; pass --allow-code")
        return self.complete(tasks, sampling, first)

    def complete(
        self, tasks: Sequence[Task], sampling: Sampling, first: int = 0
    ) -> list[Sampled | None]:
        work = []
        for number, task in enumerate(tasks, 1):
            if len(task.prompt) + sampling.max_tokens <= self._starting.context:
                rng = random.Random(f"{self._config.seed} {first + number}")
                seeds = tuple(rng.getrandbits(63) for _ in range(sampling.group_size))
                if episode := task.episode:  # The caller grades.
                    task = replace(task, episode=replace(episode, grader=OWNER))
                work.append(Assignment(0, number, task, OWNER, seeds))
        self._policy.expect_prompts(max((len(each.task.prompt) for each in work), default=0))
        found: list[Sampled | None] = [None] * len(tasks)
        for group in self._generator.make_groups(self._starting.folder, work, sampling):
            if group.failure:
                raise UserError(group.failure)
            chat_codec = self._policy.chat_codec(sampling)
            found[group.slot - 1] = Sampled(
                chat_codec.spelled(group.prompt),
                decode_with_messages(chat_codec, tasks[group.slot - 1], group),
                group.cut_off(sampling),
                group,
            )
        return found
