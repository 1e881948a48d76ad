"""top-k, top-p, min-p and stop strings on the device, as a CPU and the device itself judge them."""

from dataclasses import replace

import pytest

from node.engines.replay import measure
from node.engines.torch.engine import TorchEngine
from node.model.loading import build_model
from node.proof.checks import check_form
from node.proof.thresholds import PROFILES, judge
from node.protocol.run import CandidateRule, Sampling
from tests.support.devices import CPU, DEVICE, REQUESTS, as_letters, generate, with_stop_strings
from tests.support.episodes import assert_plain_episodes, respond


@pytest.mark.parametrize("rule", [CandidateRule(20, 0.8, 0.05), CandidateRule(top_p=0.9)], ids=str)
def test_a_group_with_every_rule_is_accepted(rule, folder_of):
    sampling = Sampling(4, 40, 1.0, candidate_rule=rule, stop_strings=("ab",))
    folder = folder_of("qwen2")
    requests = with_stop_strings(REQUESTS, sampling)
    assigned = generate(build_model(folder, "fp16", DEVICE), requests, sampling)
    assert not any(check_form(*each, sampling, as_letters) for each in assigned)
    for device in (CPU, DEVICE):
        found = measure(build_model(folder, "fp16", device), assigned, 1.0, candidates=rule)
        for each, (_, group) in zip(found, assigned, strict=True):
            assert (
                judge(each.statistics, group.token_count, PROFILES["fp16"]).judgement == "accepted"
            )


def test_what_was_drawn_past_a_stop_string_leaves_no_trace_in_an_episode(folder_of):
    sampling, folder = Sampling(4, 40, 1.0, stop_strings=("a",)), folder_of("qwen2")
    requests = [replace(each, turn_tokens=12) for each in with_stop_strings(REQUESTS, sampling)]
    made = TorchEngine(build_model(folder, "fp32", DEVICE)).generate(requests, sampling, respond)
    assert_plain_episodes(folder, requests, made, sampling)
