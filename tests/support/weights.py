"""Checkpoints as dicts of file names and contents, with weights that drift as in training."""

import torch
from safetensors.torch import save


def weights(step, count=3_000_000, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    start, drift = torch.randn(2, count, generator=generator)
    return (0.1 * start + 5e-6 * step * drift).to(dtype)


def checkpoint(step, count=3_000_000):
    return {"config.json": b"{}", "model.safetensors": save({"weight": weights(step, count)})}


def write_files(folder, files):
    folder.mkdir(parents=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def read_files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
