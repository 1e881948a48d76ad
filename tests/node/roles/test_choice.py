from dataclasses import replace

from msgspec.structs import replace as replace_field

from node.protocol.fields import GiB
from node.protocol.peer import Hardware
from node.protocol.run import Run
from node.roles.choice import Chooser, choose_roles
from node.roles.machine import Machine
from tests.support.network import RECIPE

MODEL = replace_field(RECIPE.model, parameters=32 * 10**9)
RUN = Run("large", "0" * 64, replace_field(RECIPE, precision="bf16", model=MODEL))
H100 = Machine(Hardware(8, 64 * GiB, "H100", 80 * GiB), 10**12, True, True, ("number",))
SMALL = replace(H100, hardware=Hardware(8, 512 * GiB, "4090", 24 * GiB))


def test_the_roles_follow_the_machine_and_what_the_run_is_short_of():
    assert choose_roles(RUN, H100, ())[0] == ("inference",)
    assert choose_roles(RUN, H100, ("relay",))[0] == ("inference", "relay")
    assert choose_roles(RUN, replace(H100, reachable=False), ("relay",))[0] == ("inference",)
    assert choose_roles(RUN, SMALL, ()) == (
        ("relay",),
        "the model needs 75.5 GiB, and 4090 has 24.0",
    )
    assert choose_roles(RUN, replace(SMALL, devices=4), ())[0] == ("inference",)
    assert choose_roles(RUN, replace(H100, has_compute=False), ())[0] == ("relay",)


def test_a_machine_that_can_do_nothing_is_told_why():
    roles, why = choose_roles(RUN, replace(SMALL, reachable=False), ())
    assert (roles, why.endswith("a relay must accept connections")) == ((), True)
    assert choose_roles(RUN, replace(H100, disk=10**11), ())[1].startswith(
        "checkpoints need 160 GB"
    )


def test_roles_change_for_a_lasting_need_and_do_not_flap():
    chooser = Chooser(RUN, H100, (), patience=60)
    flapping = [("validator",) if second // 50 % 2 else ("inference",) for second in range(1000)]
    assert not any(chooser.reconsider(wanted, second) for second, wanted in enumerate(flapping))
    changes = [second for second in range(1000, 1200) if chooser.reconsider(("validator",), second)]
    assert (changes, chooser.roles) == ([1010], ("validator",))
    assert [chooser.reconsider(("inference",), second) for second in (1200, 1260)] == [False, True]


def test_a_run_that_requires_an_unknown_feature_has_no_role_for_this_release():
    roles, why = choose_roles(replace_field(RUN, requires=("flight",)), H100, ("relay",))
    assert (roles, why) == (
        (),
        "this run requires flight, which this node lacks; upgrade intellect-node",
    )
