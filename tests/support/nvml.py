"""The few calls of NVIDIA's library that are used, for a machine that has no card."""

import os
import shutil
import subprocess

import pytest

# Card N is called "Card N" and has 10 (N + 1) GiB, half of it free. Card 2 has none of its own.
_DRIVER = r"""
#include <stdio.h>
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return FAULT; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetCudaComputeCapability(long card, int *major, int *minor) {
    *major = 8;
    *minor = 9;
    return card == 8 ? 2 : 0;
}
int nvmlDeviceGetCount_v2(unsigned *count) { *count = CARDS; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *card) {
    *card = index + 1;
    return index < CARDS ? 0 : 2;
}
int nvmlDeviceGetHandleByUUID(char *id, long *card) {
    *card = 8;
    return strcmp(id, "MIG-7") ? 6 : 0;
}
int nvmlDeviceGetName(long card, char *name) { sprintf(name, "Card %ld", card - 1); return 0; }
int nvmlDeviceGetUUID(long card, char *id) { sprintf(id, "GPU-a%ld-ff", card - 1); return 0; }
int nvmlDeviceGetMemoryInfo(long card, long *memory) {
    memory[0] = card * 10 << 30;
    memory[1] = memory[0] / 2;
    return card == 3 ? 3 : 0;
}
"""


def with_cards(count, folder, fault=0):
    """The environment of a process that is to see this many cards, or NVML's error `fault`."""
    if not shutil.which("cc"):
        pytest.skip("building a stand-in driver needs a compiler")
    build = ["cc", "-shared", "-fPIC", f"-DCARDS={count}", "-xc", "-", "-o", "libnvidia-ml.so.1"]
    subprocess.run([*build, f"-DFAULT={fault}"], input=_DRIVER, text=True, cwd=folder, check=True)
    inherited = {name: value for name, value in os.environ.items() if "CUDA" not in name}
    return inherited | {"LD_LIBRARY_PATH": str(folder)}
