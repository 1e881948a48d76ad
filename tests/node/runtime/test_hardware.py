import os
import shutil
import subprocess
import sys

import pytest

# The few calls of NVIDIA's library that are used, for a machine that has no card.
DRIVER = """
#include <string.h>
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) { return index < CARDS ? 0 : 2; }
int nvmlDeviceGetName(void *card, char *name, unsigned size) { strcpy(name, "A, B"); return 0; }
int nvmlDeviceGetMemoryInfo(void *card, long long *memory) { memory[0] = 80LL << 30; return 0; }
"""
SCRIPT = "from node.runtime.hardware import *; h = detect_hardware(); print((h.gpu, h.gpu_memory))"


@pytest.mark.skipif(not shutil.which("cc"), reason="building a stand-in driver needs a compiler")
@pytest.mark.parametrize(("cards", "found"), [(0, ("", 0)), (2, ("A, B", 80 << 30))])
def test_the_first_gpu_is_read_from_the_driver(tmp_path, cards, found):
    build = ["cc", "-shared", "-fPIC", f"-DCARDS={cards}", "-xc", "-", "-o", "libnvidia-ml.so.1"]
    subprocess.run(build, input=DRIVER, text=True, cwd=tmp_path, check=True)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], env=environment, text=True)
    assert output == f"{found}\n"
