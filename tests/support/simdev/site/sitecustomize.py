"""With this folder on PYTHONPATH, SIMDEV=cuda or mps reaches every child that imports torch."""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


class AroundTorch:
    """An import hook, so that a daemon that only looks for torch still does not load it."""

    def find_spec(self, name, path, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name)):
            return None
        execute = spec.loader.exec_module

        def exec_module(module):
            from tests.support.simdev.shim import load_shim

            load_shim()
            execute(module)
            from tests.support.simdev import kernels, runtime

            kernels.register()
            runtime.pretend()

        spec.loader.exec_module = exec_module
        return spec


if os.environ.get("SIMDEV"):
    sys.path.append(str(Path(__file__).parents[4]))
    sys.meta_path.insert(0, AroundTorch())
