"""The processes that `torchrun` starts. Without it there is one rank, and nothing is sent.

Rank 0 is the daemon's learner process. It repeats each call that it gets to the other ranks.
"""

import os
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from node.model.devices import alone_on_device, best_device
from node.runtime.hardware import used_device
from node.runtime.watchdog import patiently
from trainer.config import INIT_VARIABLE

# The other ranks wait in a broadcast for as long as the swarm takes over a batch.
_PATIENCE = timedelta(days=365)


def count_ranks() -> tuple[int, int]:
    """How many ranks there are, in all and on this machine."""
    return int(os.environ.get("WORLD_SIZE", "1")), int(os.environ.get("LOCAL_WORLD_SIZE", "1"))


def device_of_rank() -> torch.device:
    """The device that this process would train on."""
    device = best_device(used_device())
    if count_ranks()[0] == 1:
        return device
    if device.type == "cuda":
        return torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    return torch.device("cpu")


class Ranks:
    """This process's place among the ranks, and the collectives between them. Making one joins."""

    def __init__(self) -> None:
        self.count, _ = count_ranks()
        self.own = int(os.environ.get("RANK", "0"))
        self.device = device_of_rank()
        if self.count > 1:
            on_gpu = self.device.type == "cuda"
            if on_gpu:
                torch.cuda.set_device(self.device)
            backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
            method = os.environ.get(INIT_VARIABLE)
            with self.together():
                dist.init_process_group(backend, method, world_size=self.count, rank=self.own)
                # A group serves one thread, and the publishing thread runs beside a training step.
                self._calls, self._publishing = (
                    dist.new_group(backend="gloo", timeout=_PATIENCE) for _ in range(2)
                )

    def together(self) -> AbstractContextManager[None]:
        """Around work with collectives, in which a rank that waits for the others has not hung."""
        return patiently() if self.count > 1 else nullcontext()

    def share(self, value: object = None) -> Any:
        """Rank 0's value, on every rank."""
        box = [value]
        if self.count > 1:
            dist.broadcast_object_list(box, 0, self._calls)
        return box[0]

    def total(self, values: torch.Tensor) -> torch.Tensor:
        if self.count > 1:
            dist.all_reduce(values)
        return values

    def most(self, value: int) -> int:
        box = torch.tensor([value])
        if self.count > 1:
            dist.all_reduce(box, dist.ReduceOp.MAX)
        return int(box)

    def gathers_again(self, wanted: bool = False) -> bool:
        """Rank 0's word to the others' publishing threads, before each round of `gather`."""
        box = torch.tensor([int(wanted)])
        if self.count > 1:
            with self.together():
                dist.broadcast(box, 0, self._publishing)
        return bool(box)

    def gather(self, weight: torch.Tensor) -> torch.Tensor:
        """A parameter in bf16 on the CPU: whole on rank 0, and empty on the others."""
        if self.count == 1:
            with alone_on_device:
                return weight.detach().to("cpu", torch.bfloat16)
        rows = -(-len(weight) // self.count)
        own = torch.zeros(rows, *weight.shape[1:], dtype=torch.bfloat16)
        local = weight.detach().to_local()  # type: ignore[attr-defined]
        own[: len(local)] = local
        whole = own.new_empty(0 if self.own else self.count, *own.shape)
        with self.together():
            dist.gather(own, None if self.own else list(whole), 0, self._publishing)
        return whole.flatten(0, 1)[: len(weight)]
