"""Each sample is a request of vLLM's, whose scheduler batches them and shares their prompts.

Each turn of an episode is a request of its own, which finds the earlier ones in the prefix cache.
"""

import hashlib
import json
import os
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from node.engines.choice import EngineChoice
from node.engines.interface import Engine, Request, Turn
from node.engines.vllm.adapter import VllmAdapter, adapter_in, lora_options
from node.engines.vllm.launch import memory_on_cpu, memory_on_gpus
from node.engines.vllm.logits import SeededSequence
from node.errors import UserError
from node.model.loading import DTYPES, empty_model, quantization_config, safe_settings
from node.model.tensors import holds_int4
from node.model.weights import base_of
from node.proof.rollouts import Completion
from node.protocol.observations import Observation, interleaved
from node.protocol.run import Precision, Sampling
from node.runtime.files import write_atomically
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


class VllmRefused(UserError):
    """vLLM cannot start with this model, or in this much memory."""


@dataclass
class _Generation:
    """A sample in hand. `number` lasts, and `name` is vLLM's for its latest turn."""

    ticket: int
    request: Request
    sample: int
    number: int
    name: str = ""
    tokens: tuple[int, ...] = ()
    observations: tuple[Observation, ...] = ()
    has_ended: bool = False

    def sequence(self) -> list[int]:
        """All that follows the prompt."""
        return interleaved(self.tokens, self.observations)[0]


class VllmEngine(Engine):
    """An engine that generates with vLLM.

    `longest` is the most tokens in a prompt and its completion. `options` go to `vllm.LLM`.
    """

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
        self.llm.collective_rpc("intellect_remake_position_tables")
        self._config = self.llm.llm_engine.vllm_config
        # With several devices the hook runs in vLLM's own processes, whose reports nobody reads.
        self._stepping = patiently if choice.tensor_parallel > 1 else nullcontext
        self._numbers = count()
        self._names = count()
        self._held: dict[int, list[_Generation]] = {}
        #: By the id of the request that is being decoded.
        self._running: dict[str, _Generation] = {}
        self._turns: list[Turn] = []
        self._whole: list[int] = []
        self._base: frozenset[object] | None = None
        self._adapter: VllmAdapter | None = None
        self.load(folder)

    @patiently()
    def load(self, folder: Path) -> None:
        adapter = adapter_in(folder)
        base = base_of(folder)
        if base != self._base or not adapter:
            self._base = None
            self.llm.collective_rpc("intellect_load", args=(str(folder),))
            self._base = base
        self._adapter = VllmAdapter(adapter) if adapter else None
        if not self.llm.reset_prefix_cache():
            raise RuntimeError("vLLM still holds keys and values of the last policy")

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        # Samples of all ages are half grown on average. vLLM preempts some if they outgrow it.
        each = longest_prompt + sampling.max_tokens // 2 + self._config.cache_config.block_size
        fitting = self._config.cache_config.kv_cache_size_tokens // each
        return int(max(1, min(fitting, self._config.scheduler_config.max_num_seqs)))

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        model = self._config.model_config
        length = len(request.prompt) + sampling.max_tokens
        if length > model.max_model_len:
            raise UserError(  # vLLM would cut the completion short.
                f"a prompt and its completion may take {length} tokens, and vLLM has room for "
                f"{model.max_model_len}; allow it more memory, or ask for fewer tokens"
            )
        self._sampling = sampling
        self._held[ticket] = [
            _Generation(ticket, request, n, next(self._numbers)) for n in range(len(request.seeds))
        ]
        self._begin(self._held[ticket])

    def advance(self) -> dict[int, list[Completion]]:
        with self._stepping():
            outputs = self.llm.llm_engine.step() if self._running else []
            for output in outputs:
                reply = self._whole_reply(output)
                if reply is None:
                    continue
                generation = self._running.pop(output.request_id)
                generation.tokens += reply
                if generation.request.turn_tokens:
                    room = self._sampling.max_tokens - len(generation.sequence())
                    self._turns.append(Turn(generation.ticket, generation.sample, reply, room))
                else:
                    self._end(generation)
            whole = self._whole
            self._whole = []
            return {ticket: self._completions(self._held.pop(ticket)) for ticket in whole}

    def turns(self) -> list[Turn]:
        turns = self._turns
        self._turns = []
        return turns

    def resume(self, turn: Turn, observation: tuple[int, ...] | None) -> None:
        generation = self._held[turn.ticket][turn.sample]
        if observation is None:
            self._end(generation)
            return
        assert len(observation) < turn.room
        generation.observations += (Observation(len(generation.tokens), observation),)
        self._begin([generation])

    def clear(self) -> None:
        running = [each.name for each in self._running.values()]
        names = [each.name for held in self._held.values() for each in held if each.name]
        self._running = {}
        self._held = {}
        self._turns = []
        self._whole = []
        self.llm.llm_engine.abort_request(running, internal=True)
        # Steps that were scheduled ahead hold cache blocks until they have been collected.
        while self.llm.llm_engine.engine_core.engine_core.batch_queue:
            self.llm.llm_engine.step()
        self.llm.collective_rpc("intellect_finish", args=(dict.fromkeys(names, 0),))

    def _begin(self, generations: list[_Generation]) -> None:
        """Gives vLLM the next turn of each."""
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        sampling = self._sampling
        lora = self._adapter.request if self._adapter else None
        samples = {}
        earlier = [each.name for each in generations if each.name]
        for each in generations:
            sequence = each.sequence()
            room = sampling.max_tokens - len(sequence)
            parameters = SamplingParams(
                temperature=0,
                max_tokens=min(room, each.request.turn_tokens or room),
                stop_token_ids=_stops(sampling, self._config.model_config.get_vocab_size()),
                ignore_eos=True,
                detokenize=False,
                skip_clone=True,
                output_kind=RequestOutputKind.CUMULATIVE
                if each.request.stop_strings
                else RequestOutputKind.FINAL_ONLY,
            )
            key = str(next(self._names))
            prompt = [*each.request.prompt, *sequence]
            each.name = self.llm.llm_engine.add_request(
                key, {"prompt_token_ids": prompt}, parameters, lora_request=lora
            )
            self._running[key] = each
            seed = each.request.seeds[each.sample]
            given = len(prompt) - len(each.tokens)
            samples[each.name] = SeededSequence(each.number, seed, given, each.request.is_trusted)
        self.llm.collective_rpc("intellect_add", args=(samples, sampling, earlier))

    def _whole_reply(self, output: Any) -> tuple[int, ...] | None:
        """None while its turn goes on. With stop strings, vLLM shows each token as it comes."""
        generation, tokens = self._running[output.request_id], output.outputs[0].token_ids
        if output.finished:
            return tuple(tokens)
        assert generation.request.stop_strings
        if not generation.request.stop_strings.end_of(tokens, seen=len(tokens) - 1):
            return None
        self.llm.llm_engine.abort_request([generation.name], internal=True)
        return tuple(tokens)

    def _end(self, generation: _Generation) -> None:
        generation.has_ended = True
        if all(each.has_ended for each in self._held[generation.ticket]):
            self._whole.append(generation.ticket)

    def _completions(self, held: list[_Generation]) -> list[Completion]:
        lengths = {each.name: len(each.tokens) for each in held}
        ended = self.llm.collective_rpc("intellect_finish", args=(lengths,))[0]
        return [
            Completion(each.tokens, tuple(proofs), each.observations, logprobs=logprobs)
            for each, (proofs, logprobs) in zip(held, ended, strict=True)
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


def set_environment(on_cpu: bool) -> None:
    """Call it before vLLM is imported."""
    os.environ |= _DEFAULTS | (_CPU_DEFAULTS if on_cpu else {}) | dict(os.environ) | _REQUIRED


def _start(
    folder: Path, precision: Precision, longest: int, choice: EngineChoice, options: dict[str, Any]
) -> Any:
    on_cpu = not torch.accelerator.is_available()
    set_environment(on_cpu)
    outline = empty_model(folder, precision, torch.device("meta"), in_int4=False)
    if on_cpu:
        memory = memory_on_cpu(choice, sum(each.nbytes for each in outline.parameters()))
    else:
        memory = memory_on_gpus(choice, visible_cards()[: choice.tensor_parallel])
    # vLLM is never shown a stranger's config, which could name other code to run.
    settings = safe_settings(folder)
    context = getattr(AutoConfig.for_model(**settings), "max_position_embeddings", None)
    settings["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings["model_type"]]]
    settings["head_dtype"] = "float32" if precision == "fp16" else "model"
    if holds_int4(folder):
        settings["quantization_config"] = quantization_config(outline)
    options = lora_options(adapter_in(folder)) | options
    try:
        from vllm import LLM

        return LLM(
            str(_description_of(settings)),
            dtype=DTYPES[precision],
            load_format="dummy",  # `load` brings the weights, those of the first policy too.
            generation_config="vllm",
            skip_tokenizer_init=True,
            # `filter` and `eval` allow any prompt. The whole context seldom fits a card.
            max_model_len=_AS_MUCH_AS_FITS if longest == context else longest,
            tensor_parallel_size=choice.tensor_parallel,
            worker_extension_cls="node.engines.vllm.worker.Extension",
            use_tqdm_on_load=False,
            **({"enforce_eager": on_cpu} | _rounding(precision) | memory | options),
        )
    except (ImportError, ValueError) as error:  # Trying again would not help.
        cause = " ".join(str(error).split())[:600]
        raise VllmRefused(f"vLLM cannot start ({cause})") from error


def _description_of(settings: dict[str, Any]) -> Path:
    """A folder with only these settings, whose path is the same for every policy and every start.

    A model's path is in the key of vLLM's cache of compiled code, and compiling takes minutes.
    """
    from vllm.envs import VLLM_CACHE_ROOT

    text = json.dumps(settings, sort_keys=True).encode()
    folder = Path(VLLM_CACHE_ROOT, "intellect-node", hashlib.sha256(text).hexdigest()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / "config.json", text)
    return folder
