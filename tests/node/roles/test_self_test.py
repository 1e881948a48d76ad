import pytest
from msgspec.structs import replace

from node.compute.launch import start_compute
from node.engines.choice import EngineChoice
from node.errors import GaveUp
from node.proof.thresholds import PROFILES
from node.protocol.tasks import GroupFile
from node.roles.self_test import SelfTest
from node.runtime.child import Child
from sim.cheats.workers import QuantisedWeights


def test_a_node_declines_if_its_own_groups_would_fail(tiny):
    work = tiny.assignments()
    with Child(start_compute, tiny.recipe) as child:
        test = SelfTest(child, EngineChoice())
        lossy = GroupFile(work, tiny.file_from(tiny.as_a(QuantisedWeights), work))
        with pytest.raises(GaveUp, match=r"declining the work.*toploc: "):
            test.run(tiny.folder, lossy, PROFILES["fp32"])
        with pytest.raises(GaveUp, match=r"declining the work.*routing: "):
            test.run(tiny.folder, lossy, replace(PROFILES["fp32"], mixture=True))
        test.run(
            tiny.folder,
            GroupFile(work, tiny.file_from(child.remote.generator, work)),
            PROFILES["fp32"],
        )
        assert test.passed
