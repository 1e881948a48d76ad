"""Builds and loads `shim.cpp`, which must happen before torch is imported. It needs g++ once."""

import ctypes
import hashlib
import os
import subprocess
import sys
from functools import cache
from importlib.machinery import PathFinder
from importlib.metadata import version
from pathlib import Path

from tests.support.simdev.card import KIND

_SOURCE = Path(__file__).with_suffix(".cpp")


@cache
def load_shim():
    digest = hashlib.sha256(_SOURCE.read_bytes() + version("torch").encode()).hexdigest()[:12]
    built = _SOURCE.parents[3] / ".simdev_cache" / f"{KIND}-{digest}.so"
    if not built.exists():
        _build(built)
    shim = ctypes.PyDLL(str(built))
    shim.twin.restype = ctypes.py_object
    shim.adopt.restype = None
    shim.twin.argtypes = shim.adopt.argtypes = [ctypes.c_void_p] * 2
    return shim


def twin(tensor):
    """The same bytes, as a tensor of the other device."""
    return load_shim().twin(tensor._cdata, _wrapper())


def adopt(tensor, host):
    """Gives a device's tensor the bytes and the shape that its twin has come to have."""
    load_shim().adopt(tensor._cdata, host._cdata)


@cache
def counter(name):
    """The bytes on the device: `allocated`, or their `peak`."""
    return ctypes.c_int64.in_dll(load_shim(), name)


@cache
def _wrapper():
    python = ctypes.PyDLL(str(_torch_folder() / "lib/libtorch_python.so"))
    return ctypes.cast(python._Z16THPVariable_WrapRKN2at10TensorBaseE, ctypes.c_void_p)


def _torch_folder():
    return Path(PathFinder.find_spec("torch", sys.path).origin).parent


def _build(built):
    built.parent.mkdir(exist_ok=True)
    partial = built.with_suffix(f".{os.getpid()}")
    torch = _torch_folder()
    command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", _SOURCE, "-o", partial]
    command += [f"-DKIND={KIND.upper()}", f"-DIS_{KIND.upper()}", f"-I{torch}/include"]
    command += [f"-L{torch}/lib", f"-Wl,-rpath,{torch}/lib", "-lc10", "-ltorch_cpu"]
    subprocess.run(command, check=True)
    partial.rename(built)
