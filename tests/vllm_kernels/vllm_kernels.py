"""A plug-in that lets vLLM's wheel for GPUs run on a CPU, for `make test-vllm`.

That wheel has all of vLLM's Python, but no compiled kernel for a CPU. These stand in for the few
that have no twin in torch. The scheduler, the models and the V2 runner are vLLM's own, and the
runner's Triton kernels run in Triton's interpreter.
"""

from itertools import pairwise

import torch


def register():
    from vllm import _cpu_ops

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
    _cpu_ops.cpu_attn_reshape_and_cache = _store
    _cpu_ops.cpu_attention_with_kv_cache = _attend
    _cpu_ops.cpu_prepack_moe_weight = lambda weight, isa: weight
    _cpu_ops.cpu_fused_moe = _mix_experts
    _cpu_ops.cpu_gemm_wna16 = _multiply_by_int4
    from vllm.model_executor.custom_op import CustomOp  # Last, since it may import those by name.

    CustomOp.dispatch_forward = lambda op, *_, **__: op.forward_native


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    """A cache is `[blocks, heads, tokens of a block, head width]`. A slot of -1 is padding."""
    (rows,) = (slots >= 0).nonzero(as_tuple=True)
    size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[rows] // size, :, slots[rows] % size] = new[rows]


def _attend(
    *,
    query,
    key_cache,
    value_cache,
    output,
    query_start_loc,
    seq_lens,
    scale,
    sliding_window,
    block_table,
    softcap,
    **_,
):
    size = key_cache.shape[2]
    spans = pairwise(query_start_loc.tolist())
    for (start, stop), length, blocks in zip(spans, seq_lens.tolist(), block_table, strict=False):
        own = blocks[: -(-length // size)]
        keys, values = (
            cache[own].transpose(0, 1).flatten(1, 2)[:, None, :length].float()
            for cache in (key_cache, value_cache)
        )
        queries = query[start:stop].transpose(0, 1).unflatten(0, (len(keys), -1)).float()
        scores = queries @ keys.mT * scale
        if softcap:
            scores = (scores / softcap).tanh() * softcap
        behind = torch.arange(length - (stop - start), length)[:, None] - torch.arange(length)
        is_seen = (behind >= 0) & (behind < (sliding_window if sliding_window > 0 else length))
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(3)
        output[start:stop] = (weights @ values).flatten(0, 1).transpose(0, 1)


def _mix_experts(output, hidden, gate_and_up, down, _bias, _down_bias, shares, chosen, *_, **__):
    gate, up = torch.einsum("ti,tkoi->tko", hidden, gate_and_up[chosen]).chunk(2, 2)
    each = torch.einsum("tki,tkoi->tko", torch.nn.functional.silu(gate) * up, down[chosen])
    output.copy_((each * shares[..., None]).sum(1))


def _multiply_by_int4(*, input, q_weight, scales, bias, **_):
    """A row of `q_weight` has 16 outputs' values for each input. A row of `scales` is a group."""
    steps = (q_weight[..., None] >> torch.arange(0, 32, 4) & 15) - 8
    steps = steps.view(len(q_weight), -1, 16).transpose(0, 1).flatten(1)
    weight = (steps.unflatten(0, (len(scales), -1)).to(scales.dtype) * scales[:, None]).flatten(
        0, 1
    )
    product = input.float() @ weight.float()
    return (product if bias is None else product + bias).to(input.dtype)
