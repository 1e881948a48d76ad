from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from node.engines.choice import EngineChoice
from node.errors import GaveUp
from node.proof.thresholds import PROFILES
from node.protocol.tasks import GroupFile
from node.roles.self_test import SelfTest
from sim.cheats.workers import QuantisedWeights


def test_a_node_declines_if_its_own_groups_would_fail(tiny):
    work = tiny.assignments()
    test = SelfTest(SimpleNamespace(remote=tiny.compute), EngineChoice())
    lossy = GroupFile(work, tiny.file_from(tiny.as_a(QuantisedWeights), work))
    with pytest.raises(GaveUp, match=r"declining the work.*toploc: "):
        test.run(tiny.folder, lossy, PROFILES["fp32"])
    with pytest.raises(GaveUp, match=r"declining the work.*routing: "):
        test.run(tiny.folder, lossy, replace(PROFILES["fp32"], mixture=True))
    honest = GroupFile(work, tiny.file_from(tiny.compute.generator, work))
    test.run(tiny.folder, honest, PROFILES["fp32"])
    assert test.passed
