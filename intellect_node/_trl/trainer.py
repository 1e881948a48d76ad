"""The class that takes the place of TRL's `GRPOTrainer`."""

import json
import os
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from statistics import fmean
from typing import Any

from intellect_node._api import PathLike, Result, sample_and_grade, train
from intellect_node._command import Event, flags, run_command
from intellect_node._errors import Error
from intellect_node._scratch import scratch_folder
from intellect_node._tools import Tool
from intellect_node._trl.fields import trl_config_class
from intellect_node._trl.history import Entry, History, as_trls, prefixed
from intellect_node._trl.models import StartingPoint
from intellect_node._trl.rewards import weighted_functions
from intellect_node._trl.settings import Clock, config_of, mistakes_in, precision_of, sampling_of

_UNSUPPORTED = {
    "callbacks": "the loop runs in another process; read state.log_history afterwards",
    "optimizers": "the optimizer is torch's AdamW, as args describes it",
    "rollout_func": "completions are drawn so that others can verify them",
    "environment_factory": "give the class to intellect_node.train, as tasks.environment",
}


class GRPOTrainer:
    """Takes the arguments of TRL's, and gives them TRL's meaning. See `docs/trl.md`.

    With `friends`, other machines can join. It is True, or the address of a bootstrap.
    Whatever cannot be honoured raises `Error` at once, with its name.
    """

    def __init__(
        self,
        model: Any,
        reward_funcs: Any = None,
        args: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        reward_processing_classes: Any = None,
        callbacks: Any = None,
        optimizers: tuple[Any, Any] = (None, None),
        quantization_config: Any = None,
        peft_config: Any = None,
        tools: Sequence[Tool] | None = None,
        rollout_func: Any = None,
        environment_factory: Any = None,
        *,
        friends: bool | str | Sequence[str] = False,
    ) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.name_or_path
            args = trl_config_class()(f"{name.rpartition('/')[2]}-GRPO")
        self._start = StartingPoint(model, processing_class, peft_config, quantization_config, args)
        given = (callbacks, any(optimizers), rollout_func, environment_factory)
        pairs = zip(_UNSUPPORTED.items(), given, strict=True)
        mistakes = [f"{name}: {why}" for (name, why), value in pairs if value]
        if isinstance(eval_dataset, Mapping):
            mistakes.append("eval_dataset: give one data set, and the others to evaluate()")
        if mistakes := [*mistakes_in(args), *self._start.mistakes(), *mistakes]:
            raise Error("\n  ".join(["intellect_node.GRPOTrainer cannot honour these:", *mistakes]))
        self.args = args
        self.train_dataset = train_dataset
        self.eval_dataset = eval_dataset
        self.processing_class = processing_class
        self.state = import_module("transformers").TrainerState()
        #: Once `train` has returned.
        self.result: Result | None = None
        self._given_model = model
        self._model: Any = None
        self._rewards = weighted_functions(reward_funcs, reward_processing_classes, args)
        self._tools = list(tools or ())
        self._friends = friends

    @property
    def model(self) -> Any:
        """After `train` it is the result, which is loaded when it is first asked for."""
        if self.result is None:
            return self._given_model
        if self._model is None:
            loader = import_module("transformers").AutoModelForCausalLM
            if self._start.has_lora:
                loader = import_module("peft").AutoPeftModelForCausalLM
            with self._exported() as folder:
                self._model = loader.from_pretrained(folder, dtype="auto")
        return self._model

    def train(self, resume_from_checkpoint: PathLike | bool | None = None) -> Any:
        """Begins a new run, unless it is to resume the last one that has these settings."""
        args, began = self.args, time.monotonic()
        rows = _rows_of(self.train_dataset, "train_dataset")
        clock = Clock(args, len(rows))
        resumes = resume_from_checkpoint or args.resume_from_checkpoint
        evaluates = bool(clock.every("eval") or args.eval_on_start)
        config = config_of(clock, _is_chat(rows), bool(self._tools), bool(self._friends))
        history = History(clock)
        self.state.max_steps = clock.updates
        self.state.log_history, self.state.global_step, self.state.epoch = [], 0, 0
        with scratch_folder(_made(args.output_dir)) as folder:
            result = train(
                config | self._start.keys(folder),
                self._rewards,
                tasks=rows,
                validation=_rows_of(self.eval_dataset, "eval_dataset") if evaluates else None,
                tools=self._tools,
                friends=bool(self._friends),
                bootstrap=() if isinstance(self._friends, bool) else self._friends,
                fresh=not resumes,
                on_event=lambda event: self._hear(event, history, resumes),
                **self._device(),
            )
        self.result, self._model = result, None
        seconds = time.monotonic() - began
        earlier = result.history[: len(result.history) - len(history.steps)]
        self.state.log_history[:0] = filter(None, map(History(clock).entry_for, earlier))
        moment = history.moment(len(result.history))
        losses = [each["loss"] for each in result.history if "loss" in each]
        metrics = {
            "train_runtime": seconds,
            "train_samples_per_second": len(history.steps) * args.generation_batch_size / seconds,
            "train_steps_per_second": len(history.steps) * clock.updates_in_a_batch / seconds,
            "train_loss": fmean(losses or [0.0]),
        }
        self._log(metrics | moment)
        if clock.every("save"):
            self._write_checkpoints(result, clock)
        if args.push_to_hub:
            self.push_to_hub()
        output = import_module("transformers.trainer_utils").TrainOutput
        return output(moment["step"], metrics["train_loss"], metrics | {"epoch": moment["epoch"]})

    def evaluate(self, eval_dataset: Any = None, metric_key_prefix: str = "eval") -> Entry:
        """Samples the result, or before `train` the starting model, as a step would."""
        given = self.eval_dataset if eval_dataset is None else eval_dataset
        if isinstance(given, Mapping):
            each = (self.evaluate(v, f"{metric_key_prefix}_{k}") for k, v in given.items())
            return {name: value for metrics in each for name, value in metrics.items()}
        args, began = self.args, time.monotonic()
        rows = _rows_of(given, "eval_dataset")
        with self._exported() if self.result else scratch_folder(_made(args.output_dir)) as folder:
            keys: dict[str, Any] = {"model": folder} if self.result else self._start.keys(folder)
            found = sample_and_grade(
                keys.get("lora", {}).get("adapter") or keys["model"],
                rows,
                self._rewards,
                self._tools,
                samples=args.num_generations_eval or args.num_generations,
                prompt_column="prompt",
                verbatim=True,
                no_chat=not _is_chat(rows),
                template=json.dumps(args.chat_template_kwargs or {}),
                chat_template=keys.get("chat_template"),
                precision=precision_of(args),
                seed=args.seed,
                **sampling_of(args, bool(self._tools)),
                **self._device(),
            )
        metrics = as_trls(found["samples"]) | {"runtime": time.monotonic() - began}
        metrics = prefixed(metrics, metric_key_prefix) | {"epoch": self.state.epoch}
        self._log(metrics | {"step": self.state.global_step})
        return metrics

    def save_model(self, output_dir: PathLike | None = None) -> None:
        """Writes the model or its adapter, with the tokenizer and a model card."""
        target = _made(output_dir or self.args.output_dir)
        with self._exported(target) as folder:
            _move_files(folder, target)

    def push_to_hub(self, commit_message: str = "End of training", token: str | None = None) -> Any:
        """Uploads what `save_model` writes, and nothing else. Returns the Hub's `CommitInfo`."""
        args = self.args
        hub = import_module("huggingface_hub").HfApi(token=token or args.hub_token)
        name = args.hub_model_id or Path(args.output_dir).absolute().name
        with self._exported() as folder:
            adapter = folder / "adapter_config.json"
            if adapter.exists() and os.path.isabs(_base_named_in(adapter)):
                raise Error(
                    "the adapter's base is not on the Hub, so nobody could load it; upload the "
                    "whole model, which the trainer's command export writes with --merged"
                )
            repository = hub.create_repo(name, private=args.hub_private_repo, exist_ok=True).repo_id
            return hub.upload_folder(
                repo_id=repository,
                folder_path=folder,
                commit_message=commit_message,
                revision=args.hub_revision,
                ignore_patterns=".*",
            )

    def _device(self) -> dict[str, Any]:
        args = self.args
        return {
            "device": "cpu" if args.use_cpu else "auto",
            "engine": "vllm" if args.use_vllm else "torch",
        }

    def _hear(self, event: Event, history: History, resumes: PathLike | bool | None) -> None:
        if "event" not in event:
            if resumes:
                _check_resumed(resumes, history.moment(event["step"])["step"])
            print(f"Run {event['run'][:8]}. Dashboard: {event['dashboard']}", flush=True)
            if self._friends:
                print(f"A friend can join with: {event['join']}", flush=True)
        elif event["event"] == "warning":
            print(f"step {event['step']}: {event['warning']}", flush=True)
        elif entry := history.entry_for(event):
            self._log(entry)

    def _log(self, entry: Entry) -> None:
        self.state.log_history.append(entry)
        self.state.global_step = max(self.state.global_step, entry["step"])
        self.state.epoch = max(self.state.epoch or 0, entry["epoch"] or 0)
        print(
            {name: f"{value:.4g}" for name, value in entry.items() if value is not None}, flush=True
        )

    def _write_checkpoints(self, result: Result, clock: Clock) -> None:
        last = len(result.history)
        kept = {int(path.name[5:]) for path in result.folder.glob("checkpoints/step-*")}
        for step in sorted({*kept, last})[-(self.args.save_total_limit or 0) :]:
            target = _made(
                Path(self.args.output_dir, f"checkpoint-{step * clock.updates_in_a_batch}")
            )
            with self._exported(target, None if step == last else step) as folder:
                _move_files(folder, target)

    @contextmanager
    def _exported(self, near: Path | None = None, step: int | None = None) -> Iterator[Path]:
        """The result, in a folder that lasts for the block. It is too large for /tmp."""
        if self.result is None:
            raise Error("there is no result yet; call train() first")
        with scratch_folder(near or _made(self.args.output_dir)) as folder:
            in_fp32 = self._start.is_in_fp32 and step is None
            options = flags(out=folder / "result", run=self.result.run, step=step, fp32=in_fp32)
            run_command(["trainer", "export", *options, "--json"], quiet=True)
            yield folder / "result"


def _check_resumed(checkpoint: PathLike | bool, step: int) -> None:
    """Only a run's last save has the optimizer's state."""
    if not step:
        raise Error("resume_from_checkpoint: no saved run has these settings and this data")
    if not isinstance(checkpoint, bool) and Path(checkpoint).name != f"checkpoint-{step}":
        raise Error(f"resume_from_checkpoint: the run can go on only from step {step}; pass True")


def _rows_of(dataset: Any, name: str) -> Any:
    if dataset is None:
        raise Error(f"{name} is needed")
    if not hasattr(dataset, "__len__"):
        raise Error(f"{name} is a stream, and a run needs all its rows; pass list({name}.take(N))")
    if not len(dataset) or "prompt" not in dataset[0]:
        raise Error(f"{name} needs rows with the column 'prompt'")
    return dataset


def _is_chat(rows: Any) -> bool:
    return not isinstance(rows[0]["prompt"], str)


def _made(folder: PathLike) -> Path:
    path = Path(folder).expanduser().absolute()
    path.mkdir(parents=True, exist_ok=True)
    return path


def _base_named_in(adapter_config: Path) -> str:
    return str(json.loads(adapter_config.read_bytes())["base_model_name_or_path"])


def _move_files(source: Path, target: Path) -> None:
    """As in transformers, they take the place of an earlier model's, which may have had more."""
    new = {path.name for path in source.iterdir()}
    for name in new:
        shutil.move(source / name, target / name)
    if "config.json" in new:
        for path in target.glob("model*.safetensors*"):
            if path.name not in new:
                path.unlink()
