"""A simulated `cuda:0` or `mps:0` for a CPU build of torch. CONTRIBUTING.md says how to use it.

Such a build already has the dispatch keys and the autocast rules of both. `shim.cpp` registers a
device for them. Its tensors have the real device type, and their bytes lie in the CPU's memory.
`kernels.py` gives each op a kernel that checks the device's rules, counts itself, and runs the
CPU's. `special.py` has the ops that a CPU lacks, and `runtime.py` the module `torch.cuda` or
`torch.mps`. Tests read `card.py`.

`deepcopy` of a device's tensor and generators on the device do not work.
"""
