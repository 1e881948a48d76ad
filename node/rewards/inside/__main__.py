"""Sets the sandbox's limits, and gives `/job.json` to the runner that it names."""

import importlib
import json
import os
import resource
import sys

with open("/job.json") as file:
    job = json.load(file)
limits = {
    resource.RLIMIT_AS: job["memory"],
    resource.RLIMIT_FSIZE: job["output"],
    resource.RLIMIT_NOFILE: 64,
    # This bounds a program's threads. Root is exempt, and is then limited only by memory.
    resource.RLIMIT_NPROC: 32,
    resource.RLIMIT_CORE: 0,
}
for kind, limit in limits.items():
    resource.setrlimit(kind, (limit, limit))
os.nice(10)
sys.setrecursionlimit(100_000)
sys.set_int_max_str_digits(0)
importlib.import_module(f"{__package__}.{job.get('runner', 'runner')}").run_job(job)
