"""A run's config: its keys and their defaults. `config_loading.py` reads and checks one.

`docs/reference.md` describes every key.
"""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, field
from msgspec.structs import replace

from node.protocol.episodes import MAX_TIMEOUT, MAX_TURNS, library_of
from node.protocol.fields import GiB, Name, PublicKey
from node.protocol.peer import Hardware
from node.protocol.run import MAX_RANK, Quantization, StopStringList
from node.protocol.thresholds import Thresholds
from trainer.toml_tables import ConfigTable

_Positive = Annotated[int, Meta(ge=1, le=1 << 30)]
_Natural = Annotated[int, Meta(ge=0, le=1 << 62)]
_Rate = Annotated[float, Meta(gt=0, le=1e6)]
_Weight = Annotated[float, Meta(ge=0, le=1e6)]
_Factor = Annotated[float, Meta(ge=-1e6, le=1e6)]
_Beta = Annotated[float, Meta(ge=0, lt=1)]
_Share = Annotated[float, Meta(ge=0, le=1)]
BUILT_IN_TASKS = ("lookup", "tiny", "tiny-long")
MAX_ASYNC_LEVEL = 8
# Lets ranks meet in a file, which opens no port. torchrun's own store listens on every interface.
INIT_VARIABLE = "INTELLECT_INIT_METHOD"


class SourceConfig(ConfigTable, frozen=True):
    """One source of tasks, and how they are worded and graded."""

    source: str = ""
    weight: _Rate | None = None
    split: str = "train"
    subset: str | None = None
    prompt_column: str | None = None
    answer_column: str | None = None
    reward: str | None = None
    rewards: Annotated[dict[str, _Factor], Meta(min_length=1, max_length=32)] | None = None
    system: str | None = None
    opening: str | None = None
    chat: bool | None = None
    #: Whether a prompt keeps its blanks, and takes nothing from the row's other columns.
    verbatim: bool | None = None
    template: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    environment: Name | None = None
    environment_options: dict[str, Any] | None = None
    environment_timeout: Annotated[float, Meta(gt=0, le=MAX_TIMEOUT)] | None = None

    @property
    def environment_name(self) -> str | None:
        """Its environment. That of a library may stand in the place of a source."""
        return self.source if library_of(self.source) else self.environment

    @property
    def has_own_rows(self) -> bool:
        """Whether the tasks come from the environment."""
        return bool(self.environment_name) and self.source in ("", self.environment_name)

    @property
    def weights(self) -> dict[str, float]:
        """The weight of each reward, by its name. Empty where the rows' schema is to choose one."""
        return self.rewards or ({self.reward: 1.0} if self.reward else {})

    @property
    def later_keys(self) -> dict[str, Any]:
        """Those that are set, of the keys that a mix's sources may share."""
        names = (
            "rewards",
            "system",
            "opening",
            "chat",
            "verbatim",
            "template",
            "tools",
            "environment",
            "environment_options",
            "environment_timeout",
        )
        values = {name: getattr(self, name) for name in names}
        return {name: value for name, value in values.items() if value is not None}


class TasksConfig(SourceConfig, frozen=True):
    """A run's tasks. One source is given by these keys, and several under `mix`."""

    mix: Annotated[tuple[SourceConfig, ...], Meta(max_length=16)] = ()
    held_out: _Natural = 100
    #: A source that is read as the first is, and whose tasks take the place of held-out ones.
    validation: str | None = None
    validation_split: str | None = None
    max_prompt_tokens: _Positive | None = None
    #: Read `Config.task_order`.
    order: Literal["random", "shuffled", "given"] | None = None
    #: What "auto" comes to depends on the rows; see `trainer.tasks.grading`.
    graded_by: Literal["auto", "worker", "owner"] = "auto"

    @property
    def sources(self) -> tuple[SourceConfig, ...]:
        """Every source. One of a mix takes the shared keys that it lacks from this table."""

        def filled(source: SourceConfig) -> SourceConfig:
            keys = self.later_keys
            if source.reward:
                keys["rewards"] = None
            return replace(source, **(keys | source.later_keys))

        return tuple(map(filled, self.mix)) or (self,)

    @property
    def validation_source(self) -> SourceConfig | None:
        if not self.validation:
            return None
        split = self.validation_split or "test"
        return replace(self.sources[0], source=self.validation, split=split)


class GradingConfig(ConfigTable, frozen=True):
    parallel: Annotated[int, Meta(ge=1, le=256)] = 4
    timeout: _Rate = 600.0


class SamplingConfig(ConfigTable, frozen=True):
    group_size: Annotated[int, Meta(ge=2, le=256)] = 16
    max_tokens: Annotated[int, Meta(ge=1, le=1 << 17)] | None = None
    temperature: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=0, le=1 << 24)] = 0
    top_p: Annotated[float, Meta(gt=0, le=1)] = 1.0
    min_p: _Share = 0.0
    stop: StopStringList = ()
    max_turns: Annotated[int, Meta(ge=1, le=MAX_TURNS)] | None = None
    max_turn_tokens: Annotated[int, Meta(ge=1, le=1 << 17)] | None = None


class TrainingConfig(ConfigTable, frozen=True):
    groups_per_step: _Positive = 256
    optimizer_steps: _Positive | None = None
    learning_rate: _Rate = 3e-7
    min_learning_rate: _Weight = 0.0
    warmup_steps: _Natural = 25
    #: Of all updates. It takes the place of `warmup_steps`.
    warmup_share: _Share | None = None
    warmup_from_zero: bool = False
    max_grad_norm: _Rate = 0.1
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    betas: tuple[_Beta, _Beta] = (0.9, 0.99)
    weight_decay: Annotated[float, Meta(ge=0, le=100)] = 0.0
    loss: Literal["grpo", "dapo", "dr_grpo", "gspo", "cispo"] = "grpo"
    # Each of these four has its loss's own default, so read the properties below.
    epsilon: Annotated[float, Meta(gt=0, lt=1)] | None = None
    epsilon_high: _Rate | None = None
    delta: _Rate | None = None
    scale_rewards: Literal["group", "batch", "none"] | None = None
    mask_truncated: bool = False
    ratio: Literal["step", "sampler"] = "sampler"
    max_correction: Annotated[float, Meta(ge=1, le=1e6)] = 2.0
    async_level: Annotated[int, Meta(ge=0, le=MAX_ASYNC_LEVEL)] = 2
    max_staleness: Annotated[int, Meta(ge=0, le=16)] | None = None
    max_filtered_groups: _Positive | None = None
    online_filter: bool = True
    no_signal_weight: Annotated[float, Meta(gt=0, le=1)] = 1.0
    kl_coefficient: _Weight = 0.001
    unbiased_kl: bool = False
    entropy_coefficient: _Weight = 1e-4
    micro_batch_tokens: _Positive = 8192
    activation_checkpointing: bool = True
    save_every: _Natural = 10

    @property
    def updates(self) -> int:
        """Optimizer steps a batch. The paper takes one for every 32 groups."""
        whole, rest = divmod(self.groups_per_step, 32)
        return self.optimizer_steps or (1 if rest else whole)

    @property
    def clip_low(self) -> float:
        return self.epsilon or (3e-4 if self.loss == "gspo" else 0.2)

    @property
    def clip_high(self) -> float:
        """For CISPO it is the cap itself, as in TRL, and for the others its distance from 1."""
        usual = {"dapo": max(0.28, self.clip_low), "cispo": 5.0, "gspo": self.epsilon or 4e-4}
        return self.epsilon_high or usual.get(self.loss, self.clip_low)

    @property
    def ratio_cap(self) -> float:
        return self.delta or (4.0 if self.loss == "grpo" else math.inf)

    @property
    def reward_scale(self) -> str:
        return self.scale_rewards or ("none" if self.loss == "dr_grpo" else "group")

    @property
    def staleness_limit(self) -> int:
        usual = 4 if self.async_level <= 4 else self.async_level + 2
        return usual if self.max_staleness is None else self.max_staleness

    @property
    def filtered_limit(self) -> int:
        return self.max_filtered_groups or max(200, 20 * self.groups_per_step)


class LoraConfig(ConfigTable, frozen=True):
    rank: Annotated[int, Meta(ge=1, le=MAX_RANK)]
    alpha: _Rate = 32.0
    targets: (
        Literal["all-linear"] | Annotated[tuple[Name, ...], Meta(min_length=1, max_length=64)]
    ) = "all-linear"
    #: The folder of an adapter to go on from, which gives the other keys.
    adapter: str | None = None


class LengthConfig(ConfigTable, frozen=True):
    targets: Annotated[tuple[Annotated[int, Meta(ge=1, le=1 << 17)], ...], Meta(max_length=16)] = ()
    alpha: _Weight = 0.0003
    overlong_penalty: _Weight = 0.0
    overlong_tokens: _Natural = 0
    sentence: Annotated[str, Meta(max_length=120)] = (
        " Think for {target} tokens before giving a response."
    )


class KeepConfig(ConfigTable, frozen=True):
    rollouts_gb: _Weight = 10.0
    best: bool = True
    every: _Natural = 0


class MetricsConfig(ConfigTable, frozen=True):
    wandb: Literal["off", "offline", "online"] = "off"
    wandb_project: str = "intellect-node"


class PoolConfig(ConfigTable, frozen=True):
    public: bool = False
    validators: tuple[PublicKey, ...] = ()
    own_validator: bool = True
    invited: tuple[PublicKey, ...] = ()
    members_only: bool = False
    start_with: _Natural = 0
    relays: tuple[PublicKey, ...] = ()
    min_memory_gib: _Weight = 0.0
    min_gpu_memory_gib: _Weight = 0.0
    max_per_subnet: _Positive = 64
    max_unproven_share: _Share = 0.25

    @property
    def needs(self) -> Hardware | None:
        memory = int(self.min_memory_gib * GiB)
        gpu_memory = int(self.min_gpu_memory_gib * GiB)
        return Hardware(0, memory, "", gpu_memory) if memory or gpu_memory else None


class VerificationConfig(ConfigTable, frozen=True):
    spot_check_rate: _Share = 0.1
    audit_rate: _Share = 0.1
    proven_after: _Natural = 32
    train_on_volunteers: bool = False
    eos_floor: _Share = 0.0
    thresholds: Thresholds | None = None
    keep_checkpoints: _Natural | None = None


class Config(ConfigTable, frozen=True, kw_only=True):
    """A whole config file."""

    name: Annotated[str, Meta(min_length=1, max_length=64)] = "run"
    model: Annotated[str, Meta(min_length=1)]
    #: Once its tasks are known, a run that goes by `epochs` has its steps here too.
    steps: _Natural = 0
    epochs: _Rate | None = None
    seed: _Natural = 0
    precision: Literal["auto", "fp32", "fp16", "bf16"] = "auto"
    quantization: Quantization | None = None
    #: The text of one. In a file it may also be a path.
    chat_template: str | None = None
    output_dir: str | None = None
    evaluate_every: _Natural = 10
    #: For each held-out task. With none, the likeliest tokens are taken.
    evaluate_samples: Annotated[int, Meta(ge=1, le=256)] | None = None
    generate_only: bool = False
    tasks: TasksConfig
    grading: GradingConfig = field(default_factory=GradingConfig)
    sampling: SamplingConfig = field(default_factory=SamplingConfig)
    training: TrainingConfig = field(default_factory=TrainingConfig)
    lora: LoraConfig | None = None
    length: LengthConfig = field(default_factory=LengthConfig)
    keep: KeepConfig = field(default_factory=KeepConfig)
    metrics: MetricsConfig = field(default_factory=MetricsConfig)
    pool: PoolConfig = field(default_factory=PoolConfig)
    verification: VerificationConfig = field(default_factory=VerificationConfig)

    @property
    def task_order(self) -> str:
        return self.tasks.order or ("shuffled" if self.epochs else "random")
