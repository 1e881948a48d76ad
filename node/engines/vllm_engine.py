"""Generation with vLLM. `node.engines.vllm_worker` adds the seeded draws and the proofs."""

import json
import os
import tempfile
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from node.engines.interface import Engine, Request
from node.engines.model import DTYPES, safe_settings
from node.proof.rollouts import Completion
from node.protocol.run import Precision, Sampling
from node.runtime.watchdog import patiently

# vLLM reads these as it is imported. The hook needs the first two, whatever the user has set.
_REQUIRED = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_USE_V2_MODEL_RUNNER": "0"}
_DEFAULTS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
}
_CPU_DEFAULTS = {
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "2",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_TARGET_DEVICE": "cpu",
}


class VllmEngine(Engine):
    """`longest` is the most tokens in a prompt and its completion. `options` go to `vllm.LLM`."""

    @patiently()
    def __init__(
        self,
        folder: Path,
        precision: Precision,
        longest: int,
        tensor_parallel: int = 1,
        **options: Any,
    ) -> None:
        self._waiting: dict[int, Request] = {}
        on_cpu = not torch.cuda.is_available()
        os.environ |= _DEFAULTS | (_CPU_DEFAULTS if on_cpu else {}) | dict(os.environ) | _REQUIRED
        from vllm import LLM

        # vLLM is never shown a stranger's config, which could name other code to run.
        settings = safe_settings(folder)
        settings["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[settings["model_type"]]]
        config = tempfile.TemporaryDirectory(prefix="intellect-vllm-")
        Path(config.name, "config.json").write_text(json.dumps(settings))
        self._vocabulary: int = settings["vocab_size"]
        # With several devices the hook runs in vLLM's own processes, whose reports nobody reads.
        self._generating = patiently if tensor_parallel > 1 else nullcontext
        self.llm = LLM(
            str(folder),
            hf_config_path=config.name,
            dtype=DTYPES[precision],
            load_format="safetensors",
            generation_config="vllm",
            skip_tokenizer_init=True,
            max_model_len=longest,
            tensor_parallel_size=tensor_parallel,
            enforce_eager=on_cpu,
            worker_extension_cls="node.engines.vllm_worker.Extension",
            use_tqdm_on_load=False,
            **options,
        )
        config.cleanup()
        self.llm.collective_rpc("intellect_install")

    @patiently()
    def load(self, folder: Path) -> None:
        self.llm.collective_rpc("intellect_load", args=(str(folder),))
        self.llm.reset_prefix_cache()

    def capacity(self, sampling: Sampling, longest_prompt: int) -> int:
        return 64

    def add(self, ticket: int, request: Request, sampling: Sampling) -> None:
        self._waiting[ticket], self._sampling = request, sampling

    def advance(self) -> dict[int, list[Completion]]:
        waiting, self._waiting = self._waiting, {}
        made = self.generate(list(waiting.values()), self._sampling) if waiting else []
        return dict(zip(waiting, made, strict=True))

    def clear(self) -> None:
        self._waiting = {}

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Completion]]:
        from vllm import SamplingParams

        samples = [(request.prompt, seed) for request in requests for seed in request.seeds]
        stops = [token for token in range(self._vocabulary) if sampling.stops_at(token)]
        parameters = [
            SamplingParams(
                temperature=0,
                max_tokens=sampling.max_tokens,
                stop_token_ids=stops,
                ignore_eos=True,
                detokenize=False,
                skip_clone=True,
                extra_args={"sample": number, "seed": seed},
            )
            for number, (_, seed) in enumerate(samples)
        ]
        prompts = [{"prompt_token_ids": list(prompt)} for prompt, _ in samples]
        self.llm.collective_rpc("intellect_begin", args=(sampling.temperature,))
        with self._generating():
            outputs = self.llm.generate(prompts, parameters, use_tqdm=False)
        tokens = [tuple(output.outputs[0].token_ids) for output in outputs]
        lengths = dict(enumerate(map(len, tokens)))
        proofs = self.llm.collective_rpc("intellect_finish", args=(lengths,))[0]
        completions = (Completion(each, tuple(proofs[n])) for n, each in enumerate(tokens))
        return [[next(completions) for _ in request.seeds] for request in requests]
