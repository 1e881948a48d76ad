"""A policy as a Hugging Face folder in bf16, written one tensor at a time."""

import json
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from node.errors import UserError
from node.model.conversions import Tensors, plan_conversions, stored_form, tensors_of
from node.model.loading import empty_model
from node.model.weights import load_weights, read_weight
from node.protocol.fields import GiB
from node.runtime.model_files import INDEX, WHOLE, read_object
from node.runtime.portable import as_json
from node.runtime.watchdog import report_progress

_FILE_SIZE = 4 * GiB
# In a run's description: the tensors that no step changes, such as the biases of a router.
_BUFFERS = "buffers.safetensors"
_DTYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def keep_buffers(starting: Path, description: Path) -> None:
    """Copies the starting model's persistent buffers, if it has any, for `write_policy`."""
    outline = empty_model(description, "fp32", torch.device("meta"))
    parameters = dict(outline.named_parameters(remove_duplicate=False))
    buffers = {
        name: torch.empty_like(each, device="cpu")
        for name, each in tensors_of(outline).items()
        if name not in parameters
    }
    for name, buffer in buffers.items():
        owner, _, own_name = name.rpartition(".")
        outline.get_submodule(owner).register_buffer(own_name, buffer)
    if buffers:
        load_weights(outline, starting, buffers)
        save_file(buffers, description / _BUFFERS)


def write_policy(
    shapes: Mapping[str, Sequence[int]],
    read: Callable[[str], torch.Tensor],
    description: Path,
    folder: Path,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """Write `folder` whole or not at all. `read` is called once for each parameter, in order."""
    buffers = load_file(path) if (path := description / _BUFFERS).exists() else {}
    outlines = {n: torch.empty(s, dtype=dtype, device="meta") for n, s in shapes.items()}
    outlines |= {name: each.to("meta") for name, each in buffers.items()}
    layout = _layout_of(description, (description / "config.json").read_bytes())

    def checked(name: str) -> torch.Tensor:
        return buffers[name] if name in buffers else finite(name, read(name).to(dtype))

    with drafting(description, folder) as draft:
        stored = dict(layout.convert(outlines, outlines.__getitem__))
        write_tensors(stored, (each for _, each in layout.convert(outlines, checked)), draft)
        if dtype != torch.bfloat16:
            named = dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
            (draft / "config.json").write_bytes(as_json(read_object(draft / "config.json") | named))


@contextmanager
def drafting(description: Path, folder: Path) -> Iterator[Path]:
    """A folder with the files of the description, which takes the name `folder` at the end."""
    draft = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(draft, ignore_errors=True)
    shutil.copytree(description, draft, ignore=lambda *_: ["additional_chat_templates", _BUFFERS])
    yield draft
    draft.rename(folder)


def write_tensors(outlines: Tensors, tensors: Iterator[torch.Tensor], folder: Path) -> None:
    """The safetensors files for these outlines, from a tensor for each, in their order."""
    files = _plan(outlines)
    if len(files) > 1:
        places = {name: file for file, header in files.items() for name in header}
        size = sum(each.nbytes for each in outlines.values())
        index = {"metadata": {"total_size": size}, "weight_map": places}
        (folder / INDEX).write_text(json.dumps(index, indent=2))
    for name, header in files.items():
        # The safetensors library would want every tensor of a file in memory at once.
        text = json.dumps({"__metadata__": {"format": "pt"}, **header}).encode()
        text += b" " * (-len(text) % 8)
        with (folder / name).open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for tensor in islice(tensors, len(header)):
                file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
                report_progress()


def rewrite(source: Path, description: Path, folder: Path) -> None:
    """Any folder of the described model, as a policy of plain weights. An adapter is merged."""
    outline = empty_model(description, "fp32", torch.device("meta"))
    shapes = {name: each.shape for name, each in outline.named_parameters()}
    try:
        write_policy(shapes, partial(read_weight, outline, source), description, folder)
    except (OSError, FloatingPointError) as error:
        raise UserError(f"cannot write the model {folder}: {error}") from error


def finite(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.sum().isfinite():
        raise FloatingPointError(f"{name} is not finite, so the policy is not published")
    return tensor


class _Layout:
    """How `save_pretrained` stores a model's tensors: under other names, and each expert apart."""

    def __init__(self, description: Path) -> None:
        self._model = model = empty_model(description, "fp32", torch.device("meta"))
        self._conversions = plan_conversions(model, stored_form(model, tensors_of(model)))

    def convert(
        self, names: Iterable[str], read: Callable[[str], torch.Tensor]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Reads in order, and holds a tensor only until those that are stored with it are read."""
        held: Tensors = {}
        for name in names:
            held[name], conversion = read(name), self._conversions[name]
            if all(each in held for each in conversion.names):
                together = {each: held.pop(each) for each in conversion.names}
                yield from conversion.to_stored(self._model, together).items()


@lru_cache(maxsize=1)
def _layout_of(description: Path, config: bytes) -> _Layout:
    return _Layout(description)


def _plan(tensors: Tensors) -> dict[str, dict[str, object]]:
    """For each file, the header's entry of each tensor."""
    headers: list[dict[str, object]] = [{}]
    start = 0
    for name, tensor in tensors.items():
        size, dtype, shape = tensor.nbytes, _DTYPES[tensor.dtype], tensor.shape
        if start and start + size > _FILE_SIZE:
            headers.append({})
            start = 0
        offsets = [start, start := start + size]
        headers[-1][name] = {"dtype": dtype, "shape": list(shape), "data_offsets": offsets}
    if len(headers) == 1:
        return {WHOLE: headers[0]}
    return {
        f"model-{number:05}-of-{len(headers):05}.safetensors": header
        for number, header in enumerate(headers, 1)
    }
