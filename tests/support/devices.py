"""What the tests of a device share. It imports nothing of the network."""

import os
from dataclasses import replace
from itertools import cycle, product

import torch

from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.model.devices import best_device
from node.model.loading import build_model
from node.proof.rollouts import Group
from node.proof.stop_strings import StopStrings
from node.proof.thresholds import PROFILES, judge
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task

CPU = torch.device("cpu")
DEVICE = best_device()
IS_REAL_GPU = DEVICE != CPU and not os.environ.get("SIMDEV")
REQUESTS = [Request(tuple(range(9, 9 + n)), tuple(range(n, n + 4))) for n in (3, 80)]
SAMPLING = Sampling(4, 40, 1.0)


def pairs(several, few):
    """Every pair on a real GPU. Elsewhere the kernels are a CPU's, so each value comes once."""
    if IS_REAL_GPU:
        return list(product(several, few))
    return list(zip(several, cycle(few), strict=False))


def as_assigned(requests, made):
    return [
        (Assignment(0, 0, Task(r.prompt, ""), "", r.seeds), Group(0, r.prompt, tuple(done), ()))
        for r, done in zip(requests, made, strict=True)
    ]


def generate(model, requests=REQUESTS, sampling=SAMPLING):
    return as_assigned(requests, TorchEngine(model).generate(requests, sampling))


def findings(model, assigned, precision):
    measured = measure(model, assigned, 1.0)
    return [
        judge(each.statistics, group.token_count, PROFILES[precision])
        for each, (_, group) in zip(measured, assigned, strict=True)
    ]


def judgements(model, assigned, precision):
    return [each.judgement for each in findings(model, assigned, precision)]


def assert_products_are_exact(folder):
    """In fp32, after TF32 was turned on as NVIDIA's containers do. That would leave 3 digits."""
    torch.backends.cuda.matmul.allow_tf32 = True
    here, there = (build_model(folder, "fp32", each).lm_head for each in (DEVICE, CPU))
    hidden = torch.randn(64, here.in_features, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(here(hidden.to(DEVICE)).cpu(), there(hidden), atol=1e-5, rtol=0)


def as_letters(tokens):
    """A tokenizer's `decode` for any model, by which a short string soon comes up."""
    return "".join("abcde"[each % 5] for each in tokens)


def with_stop_strings(requests, sampling):
    rule = StopStrings(sampling.stop_strings, as_letters) if sampling.stop_strings else None
    return [replace(each, stop_strings=rule) for each in requests]
