import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace as replace_field

from node.engines.choice import EngineChoice
from node.errors import UserError
from node.model.memory.budget import overhead
from node.model.memory.devices import Devices
from node.model.memory.needs import PROCESS_MEMORY, USUAL_SAMPLES, Needs
from tests.support.allocations import step_memory
from tests.support.models import random_model
from tests.support.outlines import outline
from trainer.config_loading import load_config
from trainer.learner.ranks import Ranks
from trainer.run.memory import EVALUATION, MAIN, MemoryPlan, Workload

EXAMPLES = Path(__file__).parents[3] / "examples"
GPU, CPU = torch.device("cuda"), torch.device("cpu")
H100 = Devices(GPU, 85 * 10**9)
QWEN = "Qwen/Qwen3-4B"
PROMPT = 2048


@pytest.fixture
def plan(tmp_path):
    def make(
        example="one-gpu", model=None, devices=H100, prompt=PROMPT, local=0, keys=(), **engine
    ):
        config = load_config(EXAMPLES / f"{example}.toml")
        config = replace_field(config, model=model or config.model, **dict(keys))
        work = Workload("bf16", prompt, config.sampling.max_tokens)
        folder, evaluates = outline(config.model, tmp_path), config.tasks.held_out > 0
        return MemoryPlan(folder, config, work, devices, EngineChoice(**engine), evaluates, local)

    return make


def refusal_of(plan, has_run=False):
    with pytest.raises(UserError) as refusal:
        plan.check(has_run)
    return str(refusal.value)


def test_a_model_whose_weights_alone_would_fit_is_refused_with_the_ranks_that_would_do(plan):
    parts = plan(model=QWEN).parts()
    assert round((parts["weights, gradients and moments"] + parts["the reference"]) / 1e9) == 72
    assert 90e9 < sum(parts.values()) < 100e9
    assert "2 ranks would do" in refusal_of(plan(model=QWEN))
    plan(model=QWEN, devices=replace(H100, ranks=2, local=2)).check()


def test_the_limit_that_a_refusal_advises_is_accepted(plan):
    devices = Devices(GPU, 95 * 10**9)
    advice = refusal_of(plan(model=QWEN, devices=devices))
    limit = round(float(re.search(r"--max-memory ([\d.]+)", advice)[1]) * 1e9)
    plan(model=QWEN, devices=devices, max_memory=limit).check()
    assert "takes" in refusal_of(plan(model=QWEN, devices=devices, max_memory=limit + 10**8))


def test_a_limit_that_the_colocated_cannot_keep_is_refused_at_the_start(plan):
    advice = refusal_of(plan(max_memory=10**9))
    assert advice.startswith("--max-memory 1 is too small for the process that checks")
    plan(max_memory=round(float(re.search(r"([\d.]+) would do", advice)[1]) * 1e9)).check()


@pytest.mark.parametrize(
    ("device", "count"), [("auto", 1), ("cuda:1", 1), ("cuda:2", 0), ("cpu", 0)]
)
def test_colocated_count_only_on_a_device_that_has_a_rank(plan, device, count):
    assert len(plan(devices=replace(H100, ranks=2, local=2), device=device).colocated) == count


@pytest.mark.parametrize("example", ["one-gpu", "lora"])
@pytest.mark.parametrize("engine", [{}, {"name": "vllm", "falls_back": True}])
def test_by_default_the_learners_process_does_every_job(plan, example, engine):
    shared = plan(example, local=1, **engine)
    assert not shared.colocated
    engines = shared.engines()
    assert (engines.is_with_learner, engines.evaluation, engines.workers) == (True, None, [None])
    assert (engines.main.name, engines.main.max_memory) == ("torch", None)


def test_other_processes_on_a_gpu_are_held_to_what_the_learner_leaves(plan, tmp_path):
    fitting = plan(name="vllm", local=1)
    assert [*fitting.colocated] == [EVALUATION]
    engines = fitting.engines()
    limits = [each.max_memory for each in (engines.evaluation, *engines.workers)]
    learner = fitting.estimate.total(pass_tokens=fitting.pass_tokens())
    assert 0 <= H100.usable - learner - sum(limits) < 2
    needs = Needs.of(tmp_path, "bf16", GPU, PROMPT + 4000)
    assert min(limits) > overhead(GPU) + needs.generating
    limited = plan(max_memory=4 * 10**9)
    assert (limited.engines().main.max_memory, limited.colocated[MAIN]) == (4 * 10**9,) * 2
    with pytest.raises(UserError, match="pass --local 1"):
        plan(local=20).engines()


def test_a_run_that_has_run_is_only_warned_unless_its_weights_cannot_fit(plan, caplog):
    plan(model=QWEN).check(has_run=True)
    assert "2 ranks would do" in caplog.text
    assert "takes" in refusal_of(plan(model=QWEN, devices=Devices(GPU, 40 * 10**9)), has_run=True)


def test_a_machine_that_would_swap_is_only_warned(plan, caplog):
    small = Devices(CPU, 4 * 10**9)
    assert "on a machine that can hold 4.0" in refusal_of(plan("laptop", None, small, 50))
    plan("laptop", None, replace(small, swap=small.memory), 50).check()
    assert "on a machine that can hold 4.0" in caplog.text


@pytest.mark.parametrize("example", ["target-short", "target-long"])
def test_the_papers_runs_fit_the_machines_that_their_examples_name(plan, example):
    machines = int(re.search(r"--nnodes (\d+)", (EXAMPLES / f"{example}.toml").read_text())[1])
    assert 8 * (machines - 1) < plan(example).fewest_ranks() <= 8 * machines


@pytest.mark.parametrize(("tokens", "checkpoints"), [(16, True), (400, True), (400, False)])
def test_a_step_takes_no_more_than_its_estimate(tmp_path, tokens, checkpoints):
    random_model("qwen2", tmp_path, width=128, intermediate_size=512, num_hidden_layers=4)
    peak, estimate = step_memory(tmp_path, "fp32", tokens, checkpoints, Ranks())
    assert estimate / 2 < peak <= estimate


@pytest.mark.parametrize(
    ("model", "quantization", "most"), [(QWEN, None, 14e9), ("Qwen/Qwen3-8B", "int4", 12e9)]
)
def test_8_groups_of_8_answers_of_1024_tokens_fit_a_gaming_card(plan, model, quantization, most):
    card = Devices(GPU, int(most / 0.95))
    fitting = plan("lora", model, card, 512, local=1, keys={"quantization": quantization})
    assert fitting.estimate.total(USUAL_SAMPLES) <= most
    assert fitting.estimate.total(pass_tokens=fitting.pass_tokens()) <= most
    assert 2048 <= fitting.pass_tokens() <= 8192
    assert plan("lora", model, H100, 512).pass_tokens() == 8192


def test_a_worker_needs_under_7_gb_for_4b_in_4_bits(plan):
    needs = plan("lora", QWEN, prompt=128).estimate.needs
    sixteen = needs.model + needs.decoding(USUAL_SAMPLES, shared=14 * 128)
    assert PROCESS_MEMORY + max(needs.generating, sixteen) <= 7e9


@pytest.mark.parametrize(
    ("model", "gigabytes", "advice"),
    [
        (QWEN, 24, "an adapter would fit: add [lora] with rank = 16"),
        ("Qwen/Qwen3-8B", 16, 'add quantization = "int4" and [lora] with rank = 16'),
        ("Qwen/QwQ-32B", 24, "take a smaller model, up to Qwen/Qwen3-8B"),
    ],
)
def test_a_refusal_advises_what_would_fit(plan, model, gigabytes, advice):
    assert advice in refusal_of(plan(model=model, devices=Devices(GPU, gigabytes * 10**9)))


@pytest.mark.parametrize(("tokens", "checkpoints"), [(16, True), (600, True), (600, False)])
def test_an_adapters_step_is_within_a_fifth_of_its_estimate(tmp_path, tokens, checkpoints):
    sizes = {"intermediate_size": 384, "num_hidden_layers": 6, "head_dim": 32}
    random_model("qwen3", tmp_path, width=128, **sizes).bfloat16().save_pretrained(tmp_path)
    peak, estimate = step_memory(tmp_path, "fp32", tokens, checkpoints, Ranks(), rank=8)
    assert estimate == pytest.approx(peak, rel=0.2)
