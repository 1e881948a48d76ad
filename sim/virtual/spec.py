"""A plan: a run, and the machines for it, each as a few rates. `docs/reference.md` has the keys."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta
from msgspec.structs import replace

from node.errors import UserError
from node.protocol.run import Sampling
from trainer.config import Config, PoolConfig
from trainer.config_loading import config_from
from trainer.toml_tables import ConfigTable, convert, read_toml

_BUILT_IN = Path(__file__).parent / "plans"
_MAX_MACHINES = 5000
_MAX_GROUPS = 5_000_000

_Rate = Annotated[float, Meta(ge=0.001, le=1e12)]
_Seconds = Annotated[float, Meta(ge=0, le=1e6)]
_CacheTokens = Annotated[int, Meta(ge=1, le=1 << 40)]
_USUAL_CACHE = 1 << 19


class Work(ConfigTable, frozen=True):
    """The model and its groups.

    `signal` is the share of groups whose rewards differ. `spread` is of the log of a length.
    `delta_share` is of the bytes that learn, which with `adapter_parameters` are the adapter's.
    """

    parameters: Annotated[float, Meta(ge=1, le=1e13)]
    mean_tokens: Annotated[float, Meta(ge=1, le=1 << 17)]
    prompt_tokens: Annotated[int, Meta(ge=1, le=1 << 17)] = 200
    spread: Annotated[float, Meta(ge=0, le=3)] = 0.5
    signal: Annotated[float, Meta(ge=0.01, le=1)] = 0.6
    delta_share: Annotated[float, Meta(ge=0, le=1)] = 0.014
    adapter_parameters: Annotated[float, Meta(ge=1, le=1e11)] | None = None


class Owner(ConfigTable, frozen=True):
    """The owner's machine.

    `copies` of each delta go through its uplink; by default, one for every machine.
    `generates_per_second` is what its own devices would sample, if there were no swarm.
    If it is `local`, they do so in the swarm too. With `checks_per_second` they also check.
    """

    tokens_per_second: _Rate
    generates_per_second: _Rate | None = None
    checks_per_second: _Rate | None = None
    local: bool = False
    publish_seconds: _Seconds = 0.0
    megabits: _Rate = 1000.0
    megabits_down: _Rate = 1000.0
    copies: Annotated[float, Meta(ge=1, le=1e6)] | None = None
    gpu: bool = True
    cache_tokens: _CacheTokens = _USUAL_CACHE
    gives_up_cache: bool = False

    @property
    def as_friend(self) -> "Friends":
        """Its device, in the terms of a friend's. Nothing that it does crosses a line."""
        return Friends(
            tokens_per_second=self.generates_per_second or self.tokens_per_second,
            trains_per_second=self.tokens_per_second,
            checks_per_second=self.checks_per_second or self.tokens_per_second,
            megabits_up=math.inf,
            megabits_down=math.inf,
            gpu=self.gpu,
            cache_tokens=self.cache_tokens,
            gives_up_cache=self.gives_up_cache,
        )


class Machines(ConfigTable, frozen=True):
    """So many machines that are alike. `load_seconds` pass whenever one changes its policy."""

    tokens_per_second: _Rate
    count: Annotated[int, Meta(ge=1, le=_MAX_MACHINES)] = 1
    megabits_up: _Rate = 100.0
    megabits_down: _Rate = 100.0
    load_seconds: _Seconds = 0.0


class Workers(Machines, frozen=True):
    """Machines that generate. `cache_tokens` of all its samples fit beside one's model."""

    gpu: bool = True
    cache_tokens: _CacheTokens = _USUAL_CACHE


class Friends(Workers, frozen=True, kw_only=True):
    """Certified machines, whose one device generates, checks and trains.

    One that `gives_up_cache` for those other jobs prefills its samples again after each.
    """

    trains_per_second: _Rate
    checks_per_second: _Rate
    gives_up_cache: bool = False


class Validators(Machines, frozen=True):
    certified: bool = True


class PlanFile(ConfigTable, frozen=True):
    run: dict[str, Any]
    work: Work
    owner: Owner
    workers: Annotated[tuple[Workers, ...], Meta(max_length=100)] = ()
    validators: Annotated[tuple[Validators, ...], Meta(max_length=100)] = ()
    friends: Annotated[tuple[Friends, ...], Meta(max_length=100)] = ()


@dataclass(frozen=True)
class PoolPlan:
    config: Config
    work: Work
    owner: Owner
    workers: tuple[Workers, ...]
    validators: tuple[Validators, ...]
    friends: tuple[Friends, ...] = ()

    @property
    def machines(self) -> int:
        """Beside the owner's."""
        return sum(each.count for each in (*self.workers, *self.validators, *self.friends))

    @property
    def sampling(self) -> Sampling:
        rules = self.config.sampling
        return Sampling(rules.group_size, rules.max_tokens or 1024, rules.temperature)

    @property
    def batch_seconds(self) -> float:
        """What the owner's learner takes over a batch of the mean length."""
        return self._batch_tokens / self.owner.tokens_per_second

    @property
    def least_seconds(self) -> float:
        """What a batch takes if every friend that can trains too."""
        friends = self.friends if self.config.lora else ()
        more = sum(each.count * each.trains_per_second for each in friends)
        return self._batch_tokens / (self.owner.tokens_per_second + more)

    @property
    def seconds_alone(self) -> float | None:
        """The owner's best: it generates and trains, and nothing is checked, sent or wasted."""
        rate = self.owner.generates_per_second
        return rate and self.batch_seconds + self._batch_tokens / self._used_share / rate

    @property
    def worker_capacity(self) -> float:
        """What the workers can generate while a batch is trained, over what a batch takes."""
        own = self.owner.generates_per_second if self.owner.local else None
        rate = _total(self.workers) + _total(self.friends) + (own or 0)
        return rate * self.least_seconds / (self._batch_tokens / self._used_share)

    @property
    def validator_capacity(self) -> float:
        """The same for the validators, once every worker is proven."""
        spot_checks = self.config.verification.spot_check_rate * (1 / self._used_share - 1)
        rate = _total(self.validators) + (self.owner.checks_per_second or 0)
        rate += sum(each.count * each.checks_per_second for each in self.friends)
        return rate * self.least_seconds / self._batch_tokens / (1 + spot_checks)

    @property
    def _used_share(self) -> float:
        return self.work.signal if self.config.training.online_filter else 1.0

    @property
    def _batch_tokens(self) -> float:
        samples = self.config.training.groups_per_step * self.config.sampling.group_size
        return samples * self.work.mean_tokens


def load_plan(name: str) -> PoolPlan:
    """A built-in plan, or a file."""
    built_in = {path.stem: path for path in sorted(_BUILT_IN.glob("*.toml"))}
    path = built_in.get(name, Path(name))
    if not path.exists():
        raise UserError(f"no plan {name!r}: give a TOML file or one of {', '.join(built_in)}")
    file = convert(read_toml(path), PlanFile, path)
    config = config_from({"model": "tiny", "tasks": {"source": "tiny"}} | file.run, path)
    # Keys and hardware mean nothing here, so a real run's [pool] table can be pasted as it is.
    pool = PoolConfig(public=True, max_unproven_share=config.pool.max_unproven_share)
    plan = PoolPlan(
        replace(config, pool=pool),
        file.work,
        file.owner,
        file.workers,
        file.validators,
        file.friends,
    )
    if mistake := _mistake_in(plan):
        raise UserError(f"{path}: {mistake}")
    return plan


def _mistake_in(plan: PoolPlan) -> str | None:
    config = plan.config
    if config.steps < 2:
        return "run.steps must be at least 2"
    if plan.work.mean_tokens > plan.sampling.max_tokens:
        return "work.mean_tokens must be within run.sampling.max_tokens"
    if plan.owner.local and not plan.owner.generates_per_second:
        return "owner.local needs owner.generates_per_second"
    if not (plan.workers or plan.friends or plan.owner.local):
        return "nothing generates; add [[workers]] or [[friends]], or set owner.local"
    checks = plan.friends or plan.owner.checks_per_second
    if not (checks or any(each.certified for each in plan.validators)):
        return "one of the validators must be certified, unless there is owner.checks_per_second"
    if config.lora and plan.friends and not plan.work.adapter_parameters:
        return "friends that train need work.adapter_parameters"
    if plan.machines > _MAX_MACHINES:
        return f"a plan may have {_MAX_MACHINES} machines"
    if config.steps * config.training.groups_per_step / plan.work.signal > _MAX_GROUPS:
        return f"a plan may take {_MAX_GROUPS} groups in all; lower run.steps"
    return None


def _total(machines: Iterable[Machines]) -> float:
    return sum(each.count * each.tokens_per_second for each in machines)
