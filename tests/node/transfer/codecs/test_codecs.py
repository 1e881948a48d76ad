import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from node.transfer.codecs import exponent
from node.transfer.codecs import shard as codecs
from tests.support.waiting import refused
from tests.support.weights import weights

# Zeros, infinities and NaNs of both signs, the smallest subnormal and the largest finite value.
SPECIAL = {
    "BF16": ("<u2", [0, 0x8000, 0x7F80, 0xFF80, 0x7FC0, 0xFFFF, 0x7F81, 1, 0x7F7F]),
    "F16": ("<u2", [0, 0x8000, 0x7C00, 0xFC00, 0x7E00, 0xFFFF, 0x7C01, 1, 0x7BFF]),
    "F32": ("<u4", [0, 1 << 31, 0x7F800000, 0xFF800000, 0x7FC00000, 0xFFFFFFFF, 1, 0x7F7FFFFF]),
    "U8": ("<u1", [0, 128, 255]),
}


@st.composite
def versions(draw):
    dtype = draw(st.sampled_from(list(SPECIAL)))
    pattern, special = SPECIAL[dtype]
    value = st.sampled_from(special) | st.integers(0, np.iinfo(pattern).max)
    rng = np.random.default_rng(draw(st.integers(0, 1000)))
    size = draw(st.sampled_from([1, 2, 33, 1000, 70_000]))
    old, other = (rng.choice(draw(st.lists(value, min_size=1)), size).astype(pattern) for _ in "ab")
    new = np.where(rng.random(size) < draw(st.sampled_from([0, 1e-4, 0.05, 1])), other, old)
    return dtype, old.tobytes(), new.tobytes()


@settings(max_examples=300)
@given(versions())
def test_every_codec_is_lossless(case):
    dtype, old, new = case
    assert exponent.decode(exponent.encode(old, new, dtype), old, dtype) == new
    assert codecs.unpack(codecs.pack(new, dtype), len(new), dtype) == new
    assert codecs.apply_patch(*codecs.make_patch(old, new, dtype), old, len(new), dtype) == new


@pytest.mark.parametrize("dtype", list(SPECIAL))
def test_every_special_value_can_become_every_other_and_so_can_noise(dtype):
    pattern, special = SPECIAL[dtype]
    noise = np.random.default_rng(0).bytes(200_000)
    old = np.repeat(special, len(special)).astype(pattern).tobytes() + noise
    new = np.tile(special, len(special)).astype(pattern).tobytes() + noise[::-1]
    assert exponent.decode(exponent.encode(old, new, dtype), old, dtype) == new


def as_bytes(tensor):
    return tensor.view(torch.uint8).numpy().tobytes()


def test_a_delta_is_close_to_its_entropy():
    old, new = (weights(step, 1 << 20) for step in (0, 2))
    before, after = (each.view(torch.int16).numpy().astype(np.int64) for each in (old, new))
    exponents = before >> 7 & 0xFF
    pairs, counts = np.unique(exponents << 16 | (after - before) & 0xFFFF, return_counts=True)
    entropy = -(counts * np.log2(counts / np.bincount(exponents)[pairs >> 16])).sum() / 8
    codec, patch = codecs.make_patch(as_bytes(old), as_bytes(new), "BF16")
    assert codec == "exponent"
    assert len(patch) < 1.05 * entropy


def test_the_smaller_of_delta_and_whole_is_chosen():
    noise, zeros = os.urandom(100_000), bytes(100_000)
    assert codecs.make_patch(noise, zeros, "BF16")[0] == "planes"
    assert codecs.make_patch(b"", noise, "BF16") == ("planes", codecs.pack(noise, "BF16"))


def test_weights_pack_and_noise_is_left_alone():
    data = as_bytes(weights(0, 1 << 20))
    assert codecs.packs_well(data, "BF16")
    assert len(codecs.pack(data, "BF16")) < 0.7 * len(data)
    assert not codecs.packs_well(os.urandom(1 << 20), "BF16")


def test_the_stored_format_is_fixed():
    old, new = bytes.fromhex("803f803f0040803f0000"), bytes.fromhex("803f813fff3f803f0080")
    patch = bytes.fromhex(
        "8112000000c0f00703001f040f00ff7defff07c103c003da9f082886d11e06177964287931e600"
    )
    assert exponent.decode(patch, old, "BF16") == new


def test_a_shard_may_not_expand_past_its_stated_size():
    bomb = zstandard.compress(bytes(50_000_000))
    unsized = zstandard.ZstdCompressor(write_content_size=False).compress(bytes(50_000_000))
    for plane in (bomb, unsized):
        with refused("oversized"):
            codecs.unpack(len(plane).to_bytes(4, "little") + plane, 100_000, "U8")
    # A frame that understates its size in its header.
    liar = zstandard.compress(bytes(200_000)).replace(
        (200_000).to_bytes(4, "little"), (100_000).to_bytes(4, "little")
    )
    with refused("bad-patch"):
        codecs.unpack(len(liar).to_bytes(4, "little") + liar, 100_000, "U8")
    patch = exponent.encode(bytes(100_000), b"\1" * 100_000, "U8")
    with refused("oversized"):
        exponent.decode(patch, bytes(100), "U8")


FUZZ = """
import random
from node.errors import Refused
from node.transfer.codecs.exponent import decode, encode

rng, refusals = random.Random(0), 0
for _ in range(300):
    old = rng.randbytes(2 * rng.choice([1, 50, 3000]))
    rate = rng.choice([0.01, 1])
    new = bytes(rng.randrange(256) if rng.random() < rate else byte for byte in old)
    patch = encode(old, new, "BF16")
    for _ in range(20):
        damaged = bytearray(patch)
        damaged[rng.randrange(rng.choice([min(40, len(patch)), len(patch)]))] = rng.randrange(256)
        try:
            assert len(decode(bytes(damaged), old, "BF16")) == len(old)
        except Refused:
            refusals += 1
assert refusals > 1000
"""


def test_a_damaged_patch_never_leads_a_kernel_out_of_bounds(tmp_path):
    checked = os.environ | {"NUMBA_BOUNDSCHECK": "1", "NUMBA_CACHE_DIR": str(tmp_path)}
    result = subprocess.run(
        [sys.executable, "-c", FUZZ], env=checked, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
