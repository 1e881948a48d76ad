"""Real vLLM, on each architecture that `--engine auto` gives to it, and at length."""

from functools import partial

import pytest
import torch

import intellect_node
from node.engines.interface import Request
from node.engines.replay import measure
from node.engines.vllm.engine import VllmEngine
from node.engines.vllm.launch import TESTED
from node.model.loading import build_model
from node.proof.rollouts import Group
from node.proof.thresholds import PROFILES, judge
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from node.runtime.child import Child
from tests.support.honest import Worker, calibrated, large_key_biases, whole_model
from tests.support.models import random_model

pytestmark = pytest.mark.vllm

REQUEST = Request(tuple(range(9, 29)), (1, 2, 3))
# vLLM takes no head of under 32.
HEADS = {"head_dim": 32, "linear_key_head_dim": 32, "linear_value_head_dim": 32}


@pytest.mark.parametrize("architecture", sorted(TESTED))
def test_greedy_text_is_that_of_transformers_and_a_group_is_accepted(architecture, tmp_path):
    reference = random_model(architecture, tmp_path, width=128, **HEADS)
    with Child(VllmEngine, tmp_path, "fp32", 128) as child:
        ((greedy, *_),) = child.remote.generate([REQUEST], Sampling(3, 30, 0.0))
        (made,) = child.remote.generate([REQUEST], Sampling(3, 70, 1.0))
    theirs = reference.generate(torch.tensor([REQUEST.prompt]), max_new_tokens=30, do_sample=False)
    assert greedy.tokens == tuple(theirs[0, 20:].tolist())

    assignment = Assignment(0, 0, Task(REQUEST.prompt, ""), "", REQUEST.seeds)
    group = Group(0, REQUEST.prompt, tuple(made), ())
    (measured,) = measure(build_model(tmp_path, "fp32"), [(assignment, group)], 1.0)
    assert judge(measured.statistics, group.token_count, PROFILES["fp32"]).judgement == "accepted"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("precision", "eager"), [*((each, True) for each in PROFILES), ("bf16", False)]
)
def test_late_tokens_are_accepted_under_thresholds_that_torch_calibrated(
    precision, eager, tmp_path
):
    """On a GPU, vLLM compiles the model."""
    folder = whole_model("qwen2", tmp_path, large_key_biases, width=128)
    thresholds = calibrated(folder, precision)
    worker = Worker(folder, precision)
    # Its warm-up would compile the runner's Triton kernels, which are only interpreted here.
    start = partial(VllmEngine, enforce_eager=eager, kernel_config={"enable_jit_warmup": False})
    with Child(start, folder, precision, 8192) as child:
        worker.engine.generate = child.remote.generate
        # Triton's interpreter takes too long to draw 8,000 tokens, so a prompt leads up to them.
        shapes = ((4, 125, 0), (4, 125, 2000), (1, 125, 7800))
        assigned = [group for shape in shapes for group in worker.groups(1, *shape)]
    found = [judge(*each, thresholds) for each in worker.statistics(assigned)]
    assert [each.judgement for each in found] == ["accepted"] * 3, found


@pytest.mark.timeout(900)
def test_a_run_from_python_generates_and_evaluates_with_it(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    config = {
        "model": str(whole_model("llama", tmp_path / "model", width=128, **HEADS)),
        "steps": 2,
        "tasks": {"held_out": 2},
        "sampling": {"group_size": 4, "max_tokens": 4},
        "training": {"groups_per_step": 2, "warmup_steps": 0},
    }

    def length(completions, **_):
        return [float(sum(text.encode())) for text in completions]

    tasks = [f"Say {n}." for n in range(20)]
    result = intellect_node.train(
        config, [length], 1, tmp_path / "home", tasks=tasks, engine="vllm"
    )
    assert (len(result.history), bool(result.held_out)) == (2, True)
    # Every start and every policy has had one path, which is in the key of the compiled code.
    assert len([*(tmp_path / "cache" / "intellect-node").iterdir()]) == 1
