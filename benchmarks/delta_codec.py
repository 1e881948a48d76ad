"""The delta between consecutive demo checkpoints, beside its entropy and two other codecs.

    .venv/bin/python benchmarks/demo_checkpoints.py DIR
    .venv/bin/python benchmarks/delta_codec.py DIR

Every codec works on the same shards, in memory, on one thread; times are the best of five
interleaved rounds. The entropy is that of the difference of bit patterns given the old exponent,
over the whole model. Our size includes what the patches add to the manifest.
"""

import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import smoke
import zstandard
from large_checkpoint import write_step

from node.transfer.codecs import shard as codecs
from node.transfer.layout import cut_file, shard_size_for


def shards(folder: Path) -> list[bytes]:
    path = folder / "model.safetensors"
    data = path.read_bytes()
    cuts = cut_file(path, shard_size_for(len(data)))
    return [data[cut.offset : cut.offset + cut.size] for cut in cuts if cut.dtype == "BF16"]


def patterns(shard: bytes) -> np.ndarray:
    return np.frombuffer(shard, "<u2")


def entropy_bytes(old: list[bytes], new: list[bytes]) -> float:
    counts = np.zeros(256 << 16, np.int64)
    for start in range(0, len(old), 16):
        before, after = (patterns(b"".join(each[start : start + 16])) for each in (old, new))
        pairs = (before.astype(np.int64) >> 7 & 0xFF) << 16 | (after - before)
        counts += np.bincount(pairs, minlength=len(counts))
    table = counts.reshape(256, -1)
    rows, columns = table.nonzero()
    seen = table[rows, columns]
    return float(-(seen * np.log2(seen / table.sum(1)[rows])).sum() / 8)


def positions_and_values(old: bytes, new: bytes) -> bytes:
    changed = np.flatnonzero(patterns(old) != patterns(new))
    return zstandard.compress(changed.astype("<u4").tobytes() + patterns(new)[changed].tobytes(), 1)


def gaps_and_values(old: bytes, new: bytes) -> bytes:
    changed = np.flatnonzero(patterns(old) != patterns(new))
    gaps = np.diff(changed, prepend=0).astype("<u4")
    return zstandard.compress(gaps.tobytes() + patterns(new)[changed].tobytes(), 1)


def xor_encode(old: bytes, new: bytes) -> bytes:
    xor = patterns(old) ^ patterns(new)
    return zstandard.compress(
        np.concatenate((xor.astype(np.uint8), (xor >> 8).astype(np.uint8))), 1
    )


def xor_decode(old: bytes, patch: bytes) -> bytes:
    low, high = np.frombuffer(zstandard.decompress(patch), np.uint8).reshape(2, -1)
    return (patterns(old) ^ (low | high.astype("<u2") << 8)).tobytes()


def our_encode(old: bytes, new: bytes) -> tuple[str, bytes]:
    return codecs.make_patch(old, new, "BF16")


def our_decode(old: bytes, encoded: tuple[str, bytes]) -> bytes | bytearray:
    codec, patch = encoded
    return codecs.apply_patch(codec, patch, old, len(old), "BF16")


def compare(old: list[bytes], new: list[bytes]) -> None:
    ours, xor = list(map(our_encode, old, new)), list(map(xor_encode, old, new))
    assert list(map(our_decode, old, ours)) == new == list(map(xor_decode, old, xor))
    changed = sum((patterns(a) != patterns(b)).sum() for a, b in zip(old, new, strict=True))
    total = sum(map(len, new))
    bound = entropy_bytes(old, new)
    size = sum(len(patch) + 110 for _, patch in ours)
    print(f"  {total / 1e6:.0f} MB, {2 * changed / total:.2%} of the weights changed")
    for name, other in {
        "ours": size,
        "entropy given the old exponent": bound,
        "positions + values + zstd": sum(map(len, map(positions_and_values, old, new))),
        "the same, positions as gaps": sum(map(len, map(gaps_and_values, old, new))),
        "XOR + planes + zstd": sum(map(len, xor)),
        "whole, planes + zstd": sum(len(codecs.pack(shard, "BF16")) for shard in new),
    }.items():
        print(f"  {name:<32}{other / 1e6:8.2f} MB {other / size:7.3f} x ours")

    with ThreadPoolExecutor() as pool:
        work: dict[str, tuple[Callable, Callable, list]] = {
            "encode, ours": (map, our_encode, new),
            "encode, XOR": (map, xor_encode, new),
            "encode, ours, threaded": (pool.map, our_encode, new),
            "decode, ours": (map, our_decode, ours),
            "decode, XOR": (map, xor_decode, xor),
            "decode, ours, threaded": (pool.map, our_decode, ours),
        }
        best = dict.fromkeys(work, float("inf"))
        for _ in range(smoke.pick(5, 1)):
            for name, (each, function, second) in work.items():
                start = time.perf_counter()
                sum(map(len, each(function, old, second)))
                best[name] = min(best[name], time.perf_counter() - start)
    for name, seconds in best.items():
        print(f"  {name:<32}{seconds:8.3f} s  {seconds / best[name[:6] + ', XOR']:7.2f} x XOR")


def made_up_steps() -> list[Path]:
    """Two consecutive checkpoints, for a smoke run."""
    return [write_step(smoke.folder() / f"step_{n}", 2_000_000, n).parent for n in (0, 1)]


def main() -> None:
    folders = made_up_steps() if smoke.IS_ON else Path(sys.argv[1]).glob("step_*")
    by_step = {int(each.name.removeprefix("step_")): each for each in folders}
    for step, folder in sorted(by_step.items()):
        if following := by_step.get(step + 1):
            print(f"{folder.name} to {following.name}")
            compare(shards(folder), shards(following))


if __name__ == "__main__":
    main()
