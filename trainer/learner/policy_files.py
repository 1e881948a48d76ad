"""A policy as a Hugging Face folder in bf16, written one tensor at a time."""

import json
import math
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import torch

from node.protocol.fields import GiB
from node.runtime.watchdog import report_progress

_FILE_SIZE = 4 * GiB


def write_policy(
    shapes: Mapping[str, Sequence[int]],
    read: Callable[[str], torch.Tensor],
    description: Path,
    folder: Path,
) -> None:
    """`read` is called once for each name, in order. `folder` appears whole or not at all."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(description, draft, ignore=lambda *_: ["additional_chat_templates"])
    files = _plan(shapes)
    if len(files) > 1:
        places = {name: file for file, header in files.items() for name in header}
        size = sum(2 * math.prod(shape) for shape in shapes.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (draft / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
    for name, header in files.items():
        # The safetensors library would want every tensor of a file in memory at once.
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (draft / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for key in header:
                tensor = read(key).bfloat16().contiguous()
                if not tensor.sum().isfinite():
                    raise FloatingPointError(f"{key} is not finite, so the policy is not published")
                file.write(tensor.view(torch.uint8).numpy().data)
                report_progress()
    draft.rename(folder)


def _plan(shapes: Mapping[str, Sequence[int]]) -> dict[str, dict[str, object]]:
    """For each file, the header's entry of each tensor."""
    headers: list[dict[str, object]] = [{}]
    start = 0
    for name, shape in shapes.items():
        size = 2 * math.prod(shape)
        if start and start + size > _FILE_SIZE:
            headers.append({})
            start = 0
        offsets = [start, start := start + size]
        headers[-1][name] = {"dtype": "BF16", "shape": list(shape), "data_offsets": offsets}
    if len(headers) == 1:
        return {"model.safetensors": headers[0]}
    return {
        f"model-{number:05}-of-{len(headers):05}.safetensors": header
        for number, header in enumerate(headers, 1)
    }
