"""`doctor --measure`, on the device."""

import re
from dataclasses import replace

from node.compute.trial import Load, Trial
from node.engines.choice import EngineChoice
from tests.support.devices import IS_REAL_GPU

SIZES = {"hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300}
SMALL = Load("a toy", {"model_type": "llama", "num_attention_heads": 4} | SIZES, "fp16", 8)


def test_it_reports_a_speed_and_tells_sound_output_from_broken(
    tmp_path, monkeypatch, record_property
):
    if not IS_REAL_GPU:
        monkeypatch.setattr("node.compute.trial._SECONDS", 0)
    trial = Trial(tmp_path, EngineChoice(), None if IS_REAL_GPU else SMALL)
    speed, (assignment, group) = trial.generate()
    record_property("doctor --measure", speed)
    assert re.match(r"\d+ tokens a second, for \d+ samples of \d+ from a model like", speed)
    assert trial.check((assignment, group)).judgement == "accepted"
    misdrawn = replace(assignment, seeds=assignment.seeds[::-1])
    assert trial.check((misdrawn, group)).judgement == "fraud"
