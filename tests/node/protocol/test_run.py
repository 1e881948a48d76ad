from node.proof.thresholds import PROFILES
from node.protocol.envelope import Key
from node.protocol.features import FEATURES
from node.protocol.fields import MAX_SENTENCE, short
from node.protocol.run import MAX_BANNED, MAX_CALLED, MAX_OWN_RELAYS, Head, Opening, Policy


def test_the_fullest_head_is_within_the_size_that_released_nodes_take():
    key, large = "f" * 64, 1 << 61
    policy = Policy(1 << 30, key)
    head = Head(
        large,
        "finished",
        policy,
        policy,
        (Opening(1 << 30, policy, 1 << 30),) * 9,
        PROFILES["bf16"],
        (key,) * MAX_BANNED,
        "x" * MAX_SENTENCE,
        ("validator", "relay"),
        key,
        (short(key),) * MAX_CALLED,
        FEATURES,
        (key,) * MAX_OWN_RELAYS,
        large,
    )
    assert len(Key().sign(head).raw) <= Head.LIMIT == 8192
