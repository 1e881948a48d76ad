from msgspec.structs import replace

from node.protocol.fields import GiB
from node.protocol.peer import Hardware
from node.roles.choice import choose_role
from tests.support.network import RECIPE

LARGE = replace(RECIPE, precision="bf16", model=replace(RECIPE.model, parameters=32 * 10**9))


def test_a_machine_generates_if_the_model_fits_and_relays_if_not():
    assert choose_role(LARGE, Hardware(8, 64 * GiB, "H100", 80 * GiB), True)[0] == "inference"
    assert choose_role(LARGE, Hardware(8, 512 * GiB, "4090", 24 * GiB), True) == (
        "relay",
        "the model needs 75.5 GiB, and 4090 has 24.0",
    )
    assert choose_role(RECIPE, Hardware(2, 8 * GiB), True)[0] == "inference"
    assert choose_role(RECIPE, Hardware(2, 8 * GiB), False)[0] == "relay"
