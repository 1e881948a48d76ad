"""Between an adapter's tensors, which may be sharded over ranks, and one `Vector`."""

from collections.abc import Iterator, Mapping

import torch
from torch.distributed.tensor import DTensor, distribute_tensor

from node.model.adapters import DOWN, UP, Adapter, Pair
from node.model.gradient import Vector


@torch.no_grad()
def as_vector(tensors: Mapping[str, torch.Tensor]) -> Vector:
    wholes = (_whole(tensors[name]).flatten().cpu() for name in sorted(tensors))
    return torch.cat([*wholes]).float().numpy()


def gradients_of(weights: Mapping[str, torch.Tensor]) -> Vector:
    """Takes the gradients from these weights."""
    found = {n: torch.zeros_like(w) if w.grad is None else w.grad for n, w in weights.items()}
    for weight in weights.values():
        weight.grad = None
    return as_vector(found)


def give_gradients(weights: Mapping[str, torch.Tensor], values: Vector) -> None:
    for name, gradient in _like(weights, values):
        weight = weights[name]
        if isinstance(weight, DTensor):  # Every rank has all the values, so nothing is sent.
            mesh, placements = weight.device_mesh, weight.placements
            gradient = distribute_tensor(gradient, mesh, placements, src_data_rank=None)
        weight.grad = gradient


def adapter_like(other: Adapter, values: Vector) -> Adapter:
    """One of the same shapes, whole and in fp32, that has these values."""
    made = dict(_like(other.weights(), values))
    return Adapter(other.scale, {n: Pair(made[n + DOWN], made[n + UP]) for n in other.pairs})


def _like(
    tensors: Mapping[str, torch.Tensor], values: Vector
) -> Iterator[tuple[str, torch.Tensor]]:
    names = sorted(tensors)
    parts = torch.from_numpy(values).split([tensors[name].numel() for name in names])
    for name, part in zip(names, parts, strict=True):
        yield name, part.view(tensors[name].shape).to(tensors[name].device, copy=True)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
