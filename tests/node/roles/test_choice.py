from dataclasses import replace

from msgspec.structs import replace as replace_field

from node.protocol.fields import GiB
from node.protocol.peer import Hardware
from node.protocol.run import RoleMemory, Run, RunMemory
from node.roles.choice import Chooser, choose_roles
from node.roles.machine import Machine
from tests.support.network import RECIPE

MODEL = replace_field(RECIPE.model, parameters=32 * 10**9, width=5120, vocabulary=152_064)
LONG = {"sampling": replace_field(RECIPE.sampling, max_tokens=30_000), "longest_prompt": 2000}
RUN = Run("large", "0" * 64, replace_field(RECIPE, precision="bf16", model=MODEL, **LONG))
MEMORY = RunMemory(cpu=RoleMemory(10**12, 10**12), gpu=RoleMemory(81_100_000_000, 15_500_000_000))
H100 = Machine(Hardware(8, 64 * GiB, "H100", 80 * GiB), 10**12, True, True, ("number",))
SMALL = replace(H100, hardware=Hardware(8, 512 * GiB, "4090", 24 * GiB))
TOO_SMALL = replace(H100, hardware=Hardware(8, 512 * GiB, "3070", 8 * GiB))


def test_the_roles_follow_the_machine_and_what_the_run_is_short_of():
    assert choose_roles(RUN, MEMORY, H100, ())[0] == ("inference",)
    assert choose_roles(RUN, MEMORY, H100, ("relay",))[0] == ("inference", "relay")
    assert choose_roles(RUN, MEMORY, replace(H100, reachable=False), ("relay",))[0] == (
        "inference",
    )
    assert choose_roles(RUN, MEMORY, TOO_SMALL, ("validator",)) == (
        ("relay",),
        "validating needs 15.5 GB, and 3070 has 8.6",
    )
    assert choose_roles(RUN, MEMORY, replace(SMALL, devices=4), ())[0] == ("inference",)
    assert choose_roles(RUN, MEMORY, replace(H100, has_compute=False), ())[0] == ("relay",)


def test_a_machine_too_small_to_generate_validates():
    assert choose_roles(RUN, MEMORY, SMALL, ("validator",)) == (
        ("validator",),
        "generating needs 81.1 GB, and 4090 has 25.8, but it can validate a layer at a time",
    )
    assert choose_roles(RUN, MEMORY, SMALL, ("inference",))[0] == ("relay",)
    assert choose_roles(RUN, MEMORY, SMALL, ("inference",), now=("validator",))[0] == ("validator",)
    assert choose_roles(RUN, MEMORY, replace(SMALL, reachable=False), ("inference",))[0] == (
        "validator",
    )


def test_a_mac_counts_only_the_memory_that_its_gpu_may_use():
    memory = replace_field(MEMORY, cpu=RoleMemory(14 * 10**9, 4 * 10**9))
    machine = replace(H100, hardware=Hardware(8, 16 * GiB), reachable=False)
    assert choose_roles(RUN, memory, machine, ())[0] == ("inference",)
    roles, why = choose_roles(RUN, memory, replace(machine, uses_apple_gpu=True), ())
    assert (roles, "this Mac lets its GPU use 11.5" in why) == (("validator",), True)


def test_max_memory_counts_as_the_size_of_the_device():
    roles, why = choose_roles(RUN, MEMORY, replace(H100, max_memory=20 * 10**9), ("validator",))
    assert (roles, "and --max-memory allows 20.0" in why) == (("validator",), True)
    assert choose_roles(RUN, MEMORY, replace(H100, max_memory=10**10), ("validator",))[0] == (
        "relay",
    )


def test_a_machine_that_can_do_nothing_is_told_why():
    roles, why = choose_roles(RUN, MEMORY, replace(TOO_SMALL, reachable=False), ())
    assert (roles, why.endswith("a relay must accept connections")) == ((), True)
    assert choose_roles(RUN, MEMORY, replace(H100, disk=10**11), ())[1].startswith(
        "checkpoints need 160 GB"
    )
    roles, why = choose_roles(
        replace_field(RUN, recipe=None), None, replace(H100, reachable=False), ()
    )
    assert (roles, "the command fetch" in why) == ((), True)


def test_roles_change_for_a_lasting_need_and_do_not_flap():
    chooser = Chooser(RUN, MEMORY, H100, (), patience=60)
    flapping = [("validator",) if second // 50 % 2 else ("inference",) for second in range(1000)]
    assert not any(
        chooser.reconsider(MEMORY, wanted, second) for second, wanted in enumerate(flapping)
    )
    changes = [
        second for second in range(1000, 1200) if chooser.reconsider(MEMORY, ("validator",), second)
    ]
    assert (changes, chooser.roles) == ([1010], ("validator",))
    assert [chooser.reconsider(MEMORY, ("inference",), second) for second in (1200, 1260)] == [
        False,
        True,
    ]


def test_a_node_that_chose_before_it_had_a_head_changes_as_soon_as_it_has_one():
    chooser = Chooser(RUN, None, replace(SMALL, reachable=False), ("relay",), patience=60)
    assert chooser.roles == ("inference",)
    assert (chooser.reconsider(MEMORY, ("inference",), 0), chooser.roles) == (True, ("validator",))
