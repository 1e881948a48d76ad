"""The module `torch.cuda` or `torch.mps` of the simulated device."""

import torch
from torch.utils._pytree import tree_leaves

from tests.support.simdev import card
from tests.support.simdev.card import KIND
from tests.support.simdev.shim import counter


class Graph:
    """A CUDA graph. A replay repeats the kernels on the very memory that they had when captured."""

    def __init__(self):
        self._kernels = []
        self._overwritten = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        card.state.capturing = self

    def record(self, compute, arguments, options, written):
        self._overwritten += [(each, each.clone()) for each in written if each.numel()]
        result = compute(*arguments, **options)
        self._kernels.append((compute, arguments, options, result))
        return result

    def capture_end(self):
        """A real capture runs nothing, so what this one wrote is taken back."""
        card.state.capturing = None
        while self._overwritten:
            tensor, before = self._overwritten.pop()
            tensor.copy_(before)

    def pool(self):
        return (0, 1)

    @torch.inference_mode()
    def replay(self):
        card.launches["graph"] += 1
        for compute, arguments, options, kept in self._kernels:
            made = compute(*arguments, **options)
            for old, new in zip(tree_leaves(kept), tree_leaves(made), strict=True):
                if torch.is_tensor(old) and old is not new:
                    old.copy_(new)


class Waitable:
    """A stream or an event."""

    def __init__(self, *_, **__): ...
    def __enter__(self): ...
    def __exit__(self, *_): ...
    def record(self, *_): ...
    def wait_stream(self, _): ...

    def synchronize(self):
        card.wait("synchronize")


def pretend():
    own = _common() | (_cuda() if KIND == "cuda" else _mps())
    # Dynamo, which the optimizers import, refuses two names for one object.
    vars(getattr(torch, KIND)).update({name: _distinct(each) for name, each in own.items()})


def _common():
    idle = ("_lazy_init", "set_device", "set_rng_state", "manual_seed", "manual_seed_all")
    return dict.fromkeys(idle, lambda *_: None) | {
        "_is_in_bad_fork": lambda: False,
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_rng_state": lambda *_: torch.zeros(16, dtype=torch.uint8),
        "synchronize": lambda *_: card.wait("synchronize"),
    }


def _mps():
    return {
        "driver_allocated_memory": _allocated,
        "current_allocated_memory": _allocated,
        "recommended_max_memory": lambda: card.properties.total_memory,
        "empty_cache": card.shapes.clear,  # It drops the compiled graphs too.
    }


def _cuda():
    properties = card.properties
    numbers = ("current_device", "_exchange_device", "_maybe_exchange_device")
    return {
        **dict.fromkeys(numbers, lambda *_: 0),
        **dict.fromkeys(("Stream", "Event", "current_stream", "stream"), Waitable),
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: bool(card.state.capturing),
        "set_sync_debug_mode": lambda mode: setattr(card.state, "refuses_waits", mode == "error"),
        "empty_cache": lambda: None,
        "memory_allocated": _allocated,
        "memory_reserved": _allocated,
        "max_memory_allocated": lambda *_: counter("peak").value,
        "reset_peak_memory_stats": lambda *_: setattr(counter("peak"), "value", _allocated()),
        "mem_get_info": lambda *_: (_free(), properties.total_memory),
        "get_device_properties": lambda *_: properties,
        "get_device_name": lambda *_: properties.name,
        "get_device_capability": lambda *_: (properties.major, properties.minor),
        "is_bf16_supported": lambda *_, **__: True,
        "set_per_process_memory_fraction": lambda share, *_: setattr(card.state, "fraction", share),
    }


def _allocated(*_):
    return counter("allocated").value


def _free():
    return card.properties.total_memory - card.state.taken - _allocated()


def _distinct(value):
    if isinstance(value, type):
        return type(value.__name__, (value,), {})
    return lambda *args, **kwargs: value(*args, **kwargs)
