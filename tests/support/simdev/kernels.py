"""A kernel for every op, which checks the device's rules, is counted, and runs the CPU's."""

import threading
import time
from contextlib import contextmanager

import torch

from tests.support.simdev import card, special
from tests.support.simdev.card import KIND
from tests.support.simdev.shim import adopt, counter, twin

_KEY = KIND.upper()
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# These only change a tensor's shape, so the CPU's kernel serves any device.
_VIEWS = {"as_strided", "as_strided_", "view", "_reshape_alias", "unfold", "view_as_real"}
_VIEWS |= {"view_as_complex", "is_set_to", "set_"}
# These have a composite kernel that would look for code of the real device.
_WHOLE = {"copy_", "_to_copy", "convolution", "convolution_backward"}
_WITHOUT_LAUNCH = {"empty", "empty_strided", "resize_"}
# Their result, or its shape, is needed on the host.
_WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique"}
_WAITING |= {"_unique2", "unique_dim", "unique_consecutive", "repeat_interleave"}
_INDEXING = {"index", "_index_put_impl_"}

_library = torch.library.Library("aten", "IMPL")
_threads_inside = set()


def register():
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full in torch._C._dispatch_get_all_op_names():
        space, _, name = full.partition("::")
        is_ours = name in _WHOLE or name in special.KERNELS or has_kernel(full, "CPU")
        if space == "aten" and is_ours and not has_kernel(full, _KEY):
            _library.m.impl(full, _KEY, _lazy(name), False)
    for key in (_KEY, f"Autograd{_KEY}"):
        _library.impl("scaled_dot_product_attention", special.attention, key)
    _library.impl("rms_norm", special.rms_norm, _KEY)


def _lazy(name):
    """Reading the schemas of two thousand ops would take seconds."""
    kernel = None

    def call(*args, **kwargs):
        nonlocal kernel
        kernel = kernel or _kernel_of(name)
        return kernel(*args, **kwargs)

    return call


def _kernel_of(full):
    name, _, overload = full.partition(".")
    op = getattr(getattr(torch.ops.aten, name), overload or "default")
    if name in _VIEWS:
        return lambda *args, **kwargs: op.redispatch(_ON_CPU, *args, **kwargs)
    return _Kernel(name, op, special.KERNELS.get(full, op))


class _Kernel:
    def __init__(self, name, op, compute):
        arguments = op._schema.arguments
        self.name = name
        self._op = op
        self._compute = compute
        self._names = [each.name for each in arguments]
        self._written = {a.name for a in arguments if a.alias_info and a.alias_info.is_write}
        self._tensors = [n for n, each in enumerate(arguments) if str(each.type) == "Tensor"]
        self._is_copy = name in ("copy_", "_to_copy")

    def __call__(self, *args, **kwargs):
        given = dict(zip(self._names, args, strict=False)) | kwargs
        twins = []  # Of each argument on the device: its name, itself, its twin and their address.
        own = [self._to_host(*each, twins) for each in zip(self._names, args, strict=False)]
        options = {key: self._to_host(key, value, twins) for key, value in kwargs.items()}
        target = (kwargs.get("device") or args[0].device) if self.name == "_to_copy" else None
        leaves = target and target.type != KIND
        if leaves:
            options["device"] = target
        crosses = self._is_copy and (leaves or any(getattr(a, "is_cpu", False) for a in args))
        if self._waits(given) or (crosses and not given.get("non_blocking")):
            card.wait(self.name)
        if crosses and given.get("non_blocking") and KIND == "mps":
            card.hazard("a copy that may end after its tensor is freed or read")
        # A number that torch had wrapped in a tensor reaches Python as a number again.
        is_number = any(n < len(args) and not torch.is_tensor(args[n]) for n in self._tensors)
        compute = self._op.overloadpacket if is_number else self._compute
        written = [each for each in twins if each[0] in self._written]
        if self.name in _WITHOUT_LAUNCH:
            result = compute(*own, **options)
        elif graph := card.state.capturing:
            result = graph.record(compute, own, options, [host for _, _, host, _ in written])
        else:
            card.launches[self.name] += 1
            card.shapes.add((self.name, *(value.shape for _, value, _, _ in twins)))
            result = _alone(compute, own, options)
        for _, value, host, address in written:
            if host.data_ptr() != address or host.shape != value.shape:
                adopt(value, host)
        if self.name == "copy_":
            return args[0]
        return result if leaves else _to_device(result, {id(w[2]): w[1] for w in written})

    def _waits(self, given):
        if self.name == "_grouped_mm":  # Only a data centre's card has a kernel for it.
            return True
        return self.name in _WAITING and not given.get("output_size")

    def _to_host(self, key, value, twins):
        if isinstance(value, list | tuple):
            return [self._to_host(key, each, twins) for each in value]
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a '{KIND}' device type for generator but found 'cpu'")
        if not isinstance(value, torch.Tensor):
            return value
        is_index = self.name in _INDEXING and key == "indices"
        if is_index and (value.is_cpu or value.dtype == torch.bool):
            card.wait("indices")
        if not value.is_cpu:
            host = twin(value)
            twins.append((key, value, host, host.data_ptr()))
            return host
        if not (is_index or self._is_copy) and (value.ndim or key in self._written):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{KIND}:0 and cpu! ({key} of {self._op})"
            )
        return value


@contextmanager
def slowed():
    """Each kernel sleeps a little, so that the kernels of two busy threads are sure to meet."""
    card.state.is_slowed = True
    try:
        yield
    finally:
        card.state.is_slowed = False


def _alone(compute, arguments, options):
    thread = threading.get_ident()
    _threads_inside.add(thread)
    try:
        if KIND == "mps" and len(_threads_inside) > 1:  # It aborts: pytorch issue 197805.
            card.hazard("two threads use mps at once")
        if card.state.is_slowed:
            time.sleep(0.001)
        return compute(*arguments, **options)
    finally:
        _threads_inside.discard(thread)


def _to_device(value, written):
    """`written` has the device's tensors that were written in place, by the id of their twins."""
    if isinstance(value, tuple | list):
        return type(value)([_to_device(each, written) for each in value])
    if not isinstance(value, torch.Tensor):
        return value
    if id(value) in written:
        return written[id(value)]
    if KIND == "mps" and value.dtype == torch.float64:
        raise TypeError("Cannot convert a MPS Tensor to float64 dtype")
    total = card.properties.total_memory
    room = min(total * card.state.fraction, total - card.state.taken)
    if counter("allocated").value + value.nbytes > room:
        if KIND == "mps":
            raise RuntimeError(f"MPS backend out of memory. Tried to allocate {value.nbytes}")
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {value.nbytes}")
    return twin(value)
