"""The ops that a CPU lacks, or in which the device differs from it."""

import math

import torch

from tests.support.simdev import card
from tests.support.simdev.card import KIND

_ATEN = torch.ops.aten


def attention(
    query,
    key,
    value,
    attn_mask=None,
    dropout_p=0.0,
    is_causal=False,
    *,
    scale=None,
    enable_gqa=False,
):
    """One fused kernel where the device has one, and else the composite that makes all scores."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0.0, -torch.inf).to(query.dtype)
    learns = torch.is_grad_enabled() and any(each.requires_grad for each in (query, key, value))
    if KIND == "mps" and learns:  # It has no fused backward pass.
        return _ATEN._scaled_dot_product_attention_math(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    is_grouped = enable_gqa and (attn_mask is not None or query.dtype == torch.float32)
    if (KIND == "cuda" and is_grouped) or _lacks(query.dtype):
        card.hazard("quadratic attention")
    return _ATEN._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, dropout_p, is_causal, attn_mask=attn_mask, scale=scale
    )[0]


def rms_norm(hidden, shape, weight=None, eps=None):
    return _ATEN._fused_rms_norm(hidden, shape, weight, eps)[0]


def _fused_rms_norm(hidden, shape, weight, eps):
    return torch.rms_norm(hidden, shape, weight, eps), torch.empty(0)


def _attention_by_lengths(
    query,
    key,
    value,
    bias,
    query_starts,
    key_starts,
    most_queries,
    most_keys,
    dropout,
    mask_type,
    with_masses=False,
    *,
    scale=None,
    seqlen_k=None,
    window_size=None,
):
    """The memory-efficient kernel, for sequences with `most_queries` each and no mask."""
    assert (bias, dropout, mask_type, with_masses, window_size) == (None, 0, 0, True, None)
    assert {each.dtype for each in (query_starts, key_starts, seqlen_k)} == {torch.int32}
    assert query_starts.shape == key_starts.shape == (len(seqlen_k) + 1,)
    assert (query_starts.diff() == most_queries).all()
    assert query.dtype == key.dtype == value.dtype
    if _lacks(query.dtype) or query.shape[3] * query.dtype.itemsize % 16:
        raise RuntimeError("cutlassF: no kernel found to launch!")
    offsets = torch.arange(int(seqlen_k.max()))
    is_seen = offsets < seqlen_k[:, None]
    places = (key_starts[:-1, None] + offsets) * is_seen
    assert seqlen_k.min() > 0, "the result for no keys is not defined"
    assert places.min() >= 0, "a real card would read what lies before the cache"
    queries = query[0].unflatten(0, (-1, most_queries)).transpose(1, 2).float()
    keys, values = (each[0][places].transpose(1, 2).float() for each in (key, value))
    scores = (queries @ keys.mT * scale).masked_fill(~is_seen[:, None, None], -torch.inf)
    output = (scores.softmax(3) @ values).transpose(1, 2).to(query.dtype)
    masses = torch.full((*scores.shape[:2], math.ceil(most_queries / 32) * 32), torch.inf)
    masses[..., :most_queries] = scores.logsumexp(3)
    unused = torch.empty((), dtype=torch.int64)
    return output.reshape(query.shape).contiguous(), masses, unused, unused, most_queries, most_keys


def _into_fp32(left, right, out_dtype):
    if KIND != "cuda":
        raise NotImplementedError(f"Could not run a product with out_dtype on {KIND}")
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    if _lacks(left.dtype):
        raise RuntimeError(
            "bgemm input type at::BFloat16 and output type float is only supported for CUDA "
            "devices with compute capability 8.0 or higher"
        )
    return (left.float() @ right.float()).to(out_dtype)


def _with_tf32(op):
    """Where TF32 is allowed, an fp32 product keeps 10 bits of each input's mantissa."""

    def cut(matrix):
        return ((matrix.contiguous().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    def product(*args, **options):
        if args[-1].dtype == torch.float32 and torch.backends.cuda.matmul.allow_tf32:
            args = (*args[:-2], cut(args[-2]), cut(args[-1]))
        return op(*args, **options)

    return product


def _power_of_a_number(base, exponents, out=None):
    """No two devices agree on a power's last bit."""
    result = torch.pow(base, exponents, out=out)
    return result.copy_(result.nextafter(2 * result)) if result.is_floating_point() else result


def _lacks(dtype):
    return KIND == "cuda" and dtype == torch.bfloat16 and card.properties.major < 8


#: By the op's name and overload.
KERNELS = {
    "mm.dtype": _into_fp32,
    "bmm.dtype": _into_fp32,
    "histc": lambda values, *a, **k: torch.histc(values.float(), *a, **k).to(values.dtype),
    "_softmax": lambda x, dim, widens: (x.float() if widens else x).softmax(dim),
    "pow.Scalar": _power_of_a_number,
    "_fused_rms_norm": _fused_rms_norm,
}
if KIND == "cuda":
    KERNELS |= {name: _with_tf32(getattr(torch, name)) for name in ("mm", "bmm", "addmm")}
    KERNELS["_efficient_attention_forward"] = _attention_by_lengths
    KERNELS["_grouped_mm"] = _ATEN._grouped_mm.default
