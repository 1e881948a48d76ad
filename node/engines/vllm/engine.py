"""Each sample is a request of vLLM's, whose scheduler batches them and shares their prompts."""

import json
import os
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from node.engines.choice import EngineChoice
from node.engines.interface import Engine, Request
from node.engines.model import DTYPES, empty_model, safe_settings
from node.engines.vllm.launch import memory_on_cpu, memory_on_gpus
from node.engines.vllm.steering import Sample
from node.errors import UserError
from node.proof.rollouts import Completion
from node.protocol.run import Precision, Sampling
from node.runtime.hardware import visible_cards
from node.runtime.watchdog import patiently

# These are read as vLLM is imported. The first two hold, whatever the user has set.
_REQUIRED = {
    # The scheduler stays in this process, and so moves only in `advance`.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # Triton would multiply fp32 with a mantissa of 10 bits, which fails the checks.
    "TRITON_F32_DEFAULT": "ieee",
}
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # That sampler is compiled with nvcc, and the draws are ours anyway.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
}
_CPU_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
}
_AS_MUCH_AS_FITS = -1


@dataclass
class _Held:
    """A request in hand. `names` are vLLM's for its samples, and `ended` has their tokens."""

    names: list[str] = field(default_factory=list)
    ended: dict[str, tuple[int, ...]] = field(default_factory=dict)


class VllmEngine(Engine):
    """`longest` is the most tokens in a prompt and its completion. `options` go to `vllm.LLM`."""

    @patiently()
    def __init__(
        self,
        folder: Path,
        precision: Precision,
        longest: int,
        choice: EngineChoice | None = None,
        **options: Any,
    ) -> None:
        choice = choice or EngineChoice("vllm")
        self.llm = _start(folder, precision, longest, choice, options)
        self.llm.collective_rpc("intellect_install")
        self._config = self.llm.llm_engine.vllm_config
        # With several devices the hook runs in vLLM's own processes, whose reports nobody reads.
        self._stepping = patiently if choice.tensor_parallel > 1 else nullcontext
        self._numbers = count()
        self._held: dict[int, _Held] = {}
        #: From the id of a sample that has not ended to its ticket and its name.
        self._running: dict[str, tuple[int, str]] = {}

    @patiently()
    def load(self, folder: Path) -> None:
        self.llm.collective_rpc("intellect_load", args=(str(folder),))
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM still holds keys and values of the last policy")

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        # Samples of all ages are half grown on average. vLLM preempts some if they outgrow it.
        each = longest_prompt + sampling.max_tokens // 2 + self._config.cache_config.block_size
        fitting = self._config.cache_config.kv_cache_size_tokens // each
        return int(max(1, min(fitting, self._config.scheduler_config.max_num_seqs)))

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        model = self._config.model_config
        if (length := len(request.prompt) + sampling.max_tokens) > model.max_model_len:
            raise UserError(  # vLLM would cut the completion short.
                f"a prompt and its completion may take {length} tokens, and vLLM has room for "
                f"{model.max_model_len}; allow it more memory, or ask for fewer tokens"
            )
        held, samples = self._held.setdefault(ticket, _Held()), {}
        for seed in request.seeds:
            parameters = SamplingParams(
                temperature=0,
                max_tokens=sampling.max_tokens,
                stop_token_ids=_stops(sampling, model.get_vocab_size()),
                ignore_eos=True,
                detokenize=False,
                skip_clone=True,
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            number, prompt = next(self._numbers), {"prompt_token_ids": list(request.prompt)}
            name = self.llm.llm_engine.add_request(str(number), prompt, parameters)
            self._running[str(number)] = (ticket, name)
            held.names.append(name)
            samples[name] = Sample(number, seed, len(request.prompt))
        self.llm.collective_rpc("intellect_add", args=(samples, sampling.temperature))

    def advance(self) -> dict[int, list[Completion]]:
        with self._stepping():
            outputs = self.llm.llm_engine.step() if self._running else []
            ended = {}
            for output in outputs:
                ticket, name = self._running.pop(output.request_id)
                held = self._held[ticket]
                held.ended[name] = tuple(output.outputs[0].token_ids)
                if len(held.ended) == len(held.names):
                    ended[ticket] = self._completions(self._held.pop(ticket))
        return ended

    def clear(self) -> None:
        running = [name for _, name in self._running.values()]
        names = [name for held in self._held.values() for name in held.names]
        self._running, self._held = {}, {}
        self.llm.llm_engine.abort_request(running, internal=True)
        # Steps that were scheduled ahead hold cache blocks until they have been collected.
        while self.llm.llm_engine.engine_core.engine_core.batch_queue:
            self.llm.llm_engine.step()
        self.llm.collective_rpc("intellect_finish", args=(dict.fromkeys(names, 0),))

    def _completions(self, held: _Held) -> list[Completion]:
        lengths = {name: len(held.ended[name]) for name in held.names}
        proofs = self.llm.collective_rpc("intellect_finish", args=(lengths,))[0]
        return [
            Completion(held.ended[name], tuple(own))
            for name, own in zip(held.names, proofs, strict=True)
        ]


@lru_cache(maxsize=1)
def _stops(sampling: Sampling, vocabulary: int) -> list[int]:
    return [token for token in range(vocabulary) if sampling.stops_at(token)]


def _rounding(precision: Precision) -> dict[str, Any]:
    """Options by which vLLM rounds each step of the rotary embedding, as a validator does.

    Its own kernel and its compiler both round only at the end. Beside Qwen2's key biases, that
    difference alone makes an honest group look forged.
    """
    if precision == "fp32":
        return {}
    return {
        "compilation_config": {
            "custom_ops": ["-rotary_embedding"],
            "inductor_compile_config": {"emulate_precision_casts": True},
        }
    }


def _start(
    folder: Path, precision: Precision, longest: int, choice: EngineChoice, options: dict[str, Any]
) -> Any:
    on_cpu = not torch.accelerator.is_available()
    os.environ |= _DEFAULTS | (_CPU_DEFAULTS if on_cpu else {}) | dict(os.environ) | _REQUIRED
    if on_cpu:
        weights = empty_model(folder, precision, torch.device("meta")).parameters()
        memory = memory_on_cpu(choice, sum(each.nbytes for each in weights))
    else:
        memory = memory_on_gpus(choice, visible_cards()[: choice.tensor_parallel])
    # vLLM is never shown a stranger's config, which could name other code to run.
    settings = safe_settings(folder)
    context = getattr(AutoConfig.for_model(**settings), "max_position_embeddings", None)
    settings["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings["model_type"]]]
    settings["head_dtype"] = "float32" if precision == "fp16" else "model"
    with tempfile.TemporaryDirectory(prefix="intellect-vllm-") as config:
        Path(config, "config.json").write_text(json.dumps(settings))
        try:
            from vllm import LLM

            return LLM(
                str(folder),
                hf_config_path=config,
                dtype=DTYPES[precision],
                load_format="safetensors",
                generation_config="vllm",
                skip_tokenizer_init=True,
                # `filter` and `eval` allow any prompt. The whole context seldom fits a card.
                max_model_len=_AS_MUCH_AS_FITS if longest == context else longest,
                tensor_parallel_size=choice.tensor_parallel,
                worker_extension_cls="node.engines.vllm.worker.Extension",
                use_tqdm_on_load=False,
                **{"enforce_eager": on_cpu} | _rounding(precision) | memory | options,
            )
        except (ImportError, ValueError) as error:  # Trying again would not help.
            cause = " ".join(str(error).split())[:600]
            raise UserError(f"vLLM cannot start ({cause}); --engine torch does without") from error
