"""Which of a trainer's processes runs each job beside its learner. No torch."""

from dataclasses import dataclass, replace

from node.engines.choice import EngineChoice


@dataclass(frozen=True)
class Engines:
    """The torch engine `main` checks. It also evaluates and generates, for each that has None.

    Any other has a process of its own, with another copy of the model.
    """

    main: EngineChoice
    #: Whether `main` runs in the learner's process.
    is_with_learner: bool
    evaluation: EngineChoice | None
    workers: list[EngineChoice | None]

    @staticmethod
    def arrange(engine: EngineChoice, workers: int, is_with_learner: bool) -> "Engines":
        """Beside a learner, vLLM must have been asked for by name, since it holds its own copy."""
        main = replace(engine, name="torch", falls_back=False)
        if engine.name == "vllm" and not (is_with_learner and engine.falls_back):
            return Engines(main, is_with_learner, engine, [engine] * workers)
        return Engines(main, is_with_learner, None, [None, *[main] * workers][:workers])
