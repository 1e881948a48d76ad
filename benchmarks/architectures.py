"""Which causal language models of the installed transformers generate, verify and train.

    .venv/bin/python benchmarks/architectures.py [MODEL_TYPE ...]

Each is built small and random from its default config. One that transformers itself cannot run at
that size is "not built", which says nothing either way. For the others, the engine's greedy tokens
must be those of the library's own forward pass, and a prefill must give its log-probabilities and a
gradient. It exits with 1 if any model gives a wrong result without an error.
"""

import sys
import tempfile
import warnings
from collections import defaultdict
from pathlib import Path

import smoke
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from node.engines.interface import Request
from node.engines.torch.engine import TorchEngine
from node.errors import UserError
from node.model.loading import build_model
from node.model.prefill import Sample, prefill
from node.proof.sampling import Distributions
from node.protocol.run import Sampling

SIZES = {
    64: "hidden_size d_model n_embd embed_dim embedding_dim hidden_dim emb_dim word_embed_proj_dim "
    "input_embedding_size output_embedding_size embedding_size lru_width attention_hidden_size",
    96: "intermediate_size ffn_dim decoder_ffn_dim n_inner dff d_inner ffn_hidden_size "
    "intermediate_size_mlp shared_intermediate_size dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size q_lora_rank kv_lora_rank "
    "expert_ffn_hidden_size moe_shared_expert_intermediate_size",
    16: "head_dim v_head_dim mamba_d_head mamba_head_dim linear_key_head_dim linear_value_head_dim "
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size global_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_num_heads sliding_window "
    "num_experts num_local_experts n_routed_experts moe_num_experts hidden_size_per_layer_input",
    4: "num_hidden_layers n_layer num_layers decoder_layers n_layers num_attention_heads n_head "
    "n_heads decoder_attention_heads attention_heads num_key_value_heads linear_num_key_heads "
    "linear_num_value_heads",
    2: "num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace n_groups mamba_n_groups",
    0: "pad_token_id bos_token_id eos_token_id decoder_start_token_id",
    300: "vocab_size vocab_size_per_layer_input",
    0.1: "initializer_range",
}
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
OWN_SETTINGS: dict[str, dict] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "blenderbot": {"encoder_layers": 4},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_heads": 4, "window_size": 8},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": HYBRID,
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128, "num_blocks": 2},
}
MOST_PARAMETERS = 30e6
REQUESTS = [Request((9, 10, 11, 12, 13), (1, 2, 3)), Request((20, 21), (4, 5))]


def small_model(kind):
    defaults = AutoConfig.for_model(kind).to_dict()
    sizes = {name: size for size, names in SIZES.items() for name in names.split()}
    settings = {name: size for name, size in sizes.items() if name in defaults}
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    settings |= OWN_SETTINGS.get(kind, {})
    with torch.device("meta"):
        outline = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
    if outline.num_parameters() > MOST_PARAMETERS:
        raise ValueError("too large")
    torch.manual_seed(0)
    config = AutoConfig.for_model(kind, **settings)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().eval()
    model(torch.tensor([[1, 2, 3]]), use_cache=False)
    return model


def is_right(reference, folder):
    model = build_model(folder, "fp32", torch.device("cpu"))
    engine = TorchEngine(model)
    for temperature in (0, 1):
        made = engine.generate(REQUESTS, Sampling(3, 14, temperature))
        for request, completions in zip(REQUESTS, made, strict=True):
            prompt, tokens = request.prompt, completions[-1].tokens
            with torch.no_grad():
                logits = reference(torch.tensor([prompt + tokens]), use_cache=False).logits
            logits = logits[0, len(prompt) - 1 : -1]
            rows, seed = torch.arange(14), torch.full((14,), request.seeds[-1])
            drawn = (
                Distributions(logits, 1).draw(rows, seed, rows) if temperature else logits.argmax(1)
            )
            if tuple(drawn.tolist()) != tokens:
                return False
    (part,) = prefill(model.requires_grad_(), [Sample(prompt, tokens)])
    ours = part.scores(model, 1.0)[0]
    ours.sum().backward()
    return torch.allclose(ours, logits.log_softmax(1)[range(14), tokens], atol=1e-3)


def outcome(kind):
    with tempfile.TemporaryDirectory() as folder:
        try:
            reference = small_model(kind)
            reference.save_pretrained(folder)
        except Exception:
            return "not built", ""
        try:
            return ("right" if is_right(reference, Path(folder)) else "WRONG"), ""
        except Exception as error:
            name = "refused" if isinstance(error, UserError) else "failed"
            return name, f"{type(error).__name__}: {str(error)[-150:]}"


def main():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(50)
    transformers.logging.disable_progress_bar()
    results = defaultdict(list)
    for kind in sys.argv[1:] or smoke.pick(list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), ["llama"]):
        name, cause = outcome(kind)
        results[name].append(kind)
        if cause:
            print(f"{kind}: {cause}", flush=True)
    for name, kinds in results.items():
        print(f"{name}, {len(kinds)}: {' '.join(kinds)}")
    # `outcome` would take an error in this script for one of the model.
    if smoke.IS_ON and set(results) != {"right"}:
        sys.exit("a model that is known to work did not")
    sys.exit("WRONG" in results)


if __name__ == "__main__":
    main()
