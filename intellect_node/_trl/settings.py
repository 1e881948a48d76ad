"""From a `GRPOConfig` to the config of a run. `docs/trl.md` has where the two must differ."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from intellect_node._trl.fields import refusals

Table = dict[str, Any]

_LOSSES = ("grpo", "dapo", "dr_grpo", "cispo")
_SCHEDULES = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}
_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")
_CANDIDATES = ("temperature", "top_k", "top_p", "min_p")
# vLLM's name for the same, and transformers'.
_STOPS = ("stop", "stop_strings")
_MOST_TURNS = 1024
_NO_CLIP = 1e6


@dataclass(frozen=True)
class Clock:
    """TRL counts updates, and a run counts batches. `rows` are those of the training set."""

    args: Any
    rows: int

    @property
    def groups(self) -> int:
        return int(self.args.generation_batch_size // self.args.num_generations)

    @property
    def updates_in_a_batch(self) -> int:
        return max(1, int(self.args.steps_per_generation // self.args.gradient_accumulation_steps))

    @property
    def updates_in_an_epoch(self) -> int:
        return max(1, self.rows // self.groups) * self.updates_in_a_batch

    @property
    def updates(self) -> int:
        if self.args.max_steps > 0:
            return int(self.args.max_steps)
        return math.ceil(float(self.args.num_train_epochs) * self.updates_in_an_epoch)

    def batches(self, updates: int) -> int:
        return -(-updates // self.updates_in_a_batch)

    def every(self, what: str) -> int:
        """The batches from one `logging`, `eval` or `save` to the next. With 0 there are none."""
        strategy = plain(getattr(self.args, f"{what}_strategy"))
        if strategy == "no":
            return 0
        if strategy == "epoch":
            return self.batches(self.updates_in_an_epoch)
        count = getattr(self.args, f"{what}_steps")
        return self.batches(math.ceil(count * self.updates) if count < 1 else int(count))


def plain(choice: Any) -> Any:
    """transformers keeps some choices as enums."""
    return getattr(choice, "value", choice)


def mistakes_in(args: Any) -> Iterator[str]:
    """Each field that cannot be honoured as it is set, with the reason."""
    yield from refusals(args)
    clock = Clock(args, 1)
    is_by_token = args.loss_type in ("dapo", "cispo")
    lowest = (
        {"min_lr", "min_lr_rate"} if plain(args.lr_scheduler_type).endswith("min_lr") else set()
    )
    rules = {
        "loss_type": (args.loss_type in _LOSSES, f"it may be {', '.join(_LOSSES)}"),
        "importance_sampling_level": (
            args.importance_sampling_level == "token" or args.loss_type == "grpo",
            "it needs loss_type='grpo', which makes GSPO",
        ),
        "entropy_coef": (
            not args.entropy_coef or is_by_token,
            "it is a mean over tokens only with loss_type 'dapo' or 'cispo'",
        ),
        "lr_scheduler_type": (
            plain(args.lr_scheduler_type) in _SCHEDULES,
            f"it may be {', '.join(_SCHEDULES)}",
        ),
        "lr_scheduler_kwargs": (
            {*(args.lr_scheduler_kwargs or ())} <= lowest,
            "it may only hold min_lr or min_lr_rate, for cosine_with_min_lr",
        ),
        "optim": (plain(args.optim) in _OPTIMIZERS, "the optimizer is torch's AdamW"),
        "steps_per_generation": (
            args.steps_per_generation % args.gradient_accumulation_steps == 0
            and clock.groups % clock.updates_in_a_batch == 0,
            "a batch must make a whole number of updates, each of whole groups",
        ),
        "max_steps": (
            args.max_steps <= 0 or args.max_steps % clock.updates_in_a_batch == 0,
            f"it must be a multiple of the {clock.updates_in_a_batch} updates of a batch",
        ),
        "generation_kwargs": (
            {*(args.generation_kwargs or ())} <= {*_CANDIDATES, *_STOPS},
            f"it may hold {', '.join(_CANDIDATES)} and stop_strings",
        ),
        "max_completion_length": (args.max_completion_length, "every completion needs a limit"),
        "vllm_importance_sampling_mode": (
            args.vllm_importance_sampling_mode in ("token_truncate", "sequence_mask"),
            "the correction is 'token_truncate'",
        ),
        "report_to": ({*args.report_to} <= {"wandb"}, "it may be 'wandb' or 'none'"),
        "save_strategy": (
            plain(args.save_strategy) != "best",
            "the trainer's command export gives the best step afterwards",
        ),
        "data_seed": (args.data_seed in (None, args.seed), "seed also orders the tasks"),
    }
    for name, (holds, why) in rules.items():
        if not holds:
            yield f"{name}={plain(getattr(args, name))!r:.60}: {why}"
    if args.world_size > 1:
        yield "several processes: start the script once, with python, and let friends in"


def config_of(clock: Clock, is_chat: bool, has_tools: bool, has_friends: bool) -> Table:
    """All but the model and the rows."""
    args = clock.args
    is_tracked = "wandb" in args.report_to
    mode = "offline" if os.environ.get("WANDB_MODE") == "offline" else "online"
    return {
        "name": (args.run_name or os.path.basename(os.path.abspath(args.output_dir)) or "run")[:64],
        "seed": args.seed,
        "steps": clock.batches(clock.updates),
        "precision": precision_of(args),
        "evaluate_every": clock.every("eval"),
        "evaluate_samples": args.num_generations_eval or args.num_generations,
        "tasks": {
            "prompt_column": "prompt",
            "chat": is_chat,
            "verbatim": True,
            "template": args.chat_template_kwargs or None,
            "held_out": 0,
            "order": "shuffled" if args.shuffle_dataset else "given",
        },
        "sampling": {"group_size": args.num_generations, **sampling_of(args, has_tools)},
        "training": _optimizer_of(clock) | _loss_of(args) | _staleness_of(args, has_friends),
        "keep": {"every": clock.every("save"), "best": bool(clock.every("eval"))},
        "metrics": {
            "wandb": mode if is_tracked else "off",
            "wandb_project": os.environ.get("WANDB_PROJECT", "huggingface"),
        },
    }


def precision_of(args: Any) -> str:
    return "fp16" if args.fp16 else "bf16" if args.bf16 else "fp32"


def sampling_of(args: Any, has_tools: bool) -> Table:
    given = args.generation_kwargs or {}
    table = {name: given.get(name, getattr(args, name)) for name in _CANDIDATES}
    stop: str | list[str] = next((given[name] for name in _STOPS if given.get(name)), [])
    table |= {
        "top_k": max(0, table["top_k"] or 0),
        "stop": [stop] if isinstance(stop, str) else list(stop),
        "max_tokens": args.max_completion_length,
    }
    if has_tools:
        calls = args.max_tool_calling_iterations
        table["max_turns"] = _MOST_TURNS if calls is None else calls + 1
    return table


def _optimizer_of(clock: Clock) -> Table:
    args = clock.args
    schedule, more = plain(args.lr_scheduler_type), args.lr_scheduler_kwargs or {}
    checkpoints = (args.activation_checkpointing, args.gradient_checkpointing, True)
    return {
        "groups_per_step": clock.groups,
        "optimizer_steps": clock.updates_in_a_batch,
        "learning_rate": args.learning_rate,
        "min_learning_rate": more.get("min_lr", more.get("min_lr_rate", 0) * args.learning_rate),
        "schedule": _SCHEDULES[schedule],
        "warmup_steps": 0 if schedule == "constant" else args.get_warmup_steps(clock.updates),
        "warmup_from_zero": True,
        "betas": [args.adam_beta1, args.adam_beta2],
        "weight_decay": args.weight_decay,
        "max_grad_norm": args.max_grad_norm or _NO_CLIP,
        "activation_checkpointing": next(each for each in checkpoints if each is not None),
    }


def _loss_of(args: Any) -> Table:
    loss = "gspo" if args.importance_sampling_level == "sequence" else args.loss_type
    table = {
        "loss": loss,
        "epsilon_high": args.epsilon if args.epsilon_high is None else args.epsilon_high,
        "scale_rewards": args.scale_rewards,
        "mask_truncated": args.mask_truncated_completions,
        "online_filter": False,
        "kl_coefficient": args.beta,
        "unbiased_kl": args.use_bias_correction_kl,
        "entropy_coefficient": args.entropy_coef,
    }
    if loss != "cispo":
        table |= {"epsilon": args.epsilon, "delta": args.delta or _NO_CLIP}
    return table


def _staleness_of(args: Any, has_friends: bool) -> Table:
    """Friends can only help if they generate while a step is learned."""
    corrects = args.vllm_importance_sampling_correction and (args.use_vllm or has_friends)
    table = {
        "ratio": "sampler" if corrects else "step",
        "max_correction": args.vllm_importance_sampling_clip_max or _NO_CLIP,
    }
    return table if has_friends else table | {"async_level": 0, "max_staleness": 0}
