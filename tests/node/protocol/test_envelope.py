import pytest
from hypothesis import given
from hypothesis import strategies as st

from node.errors import Refused
from node.protocol.envelope import Key, verify
from node.protocol.peer import NodeRecord, Pass
from node.protocol.pool import JobRequest, open_message
from node.protocol.run import Run, verify_run
from tests.support.network import RECIPE
from tests.support.waiting import refused

KEY = Key(bytes(32))
RUN = "ab" * 32
SIGNED = KEY.sign(JobRequest(7), RUN)


def test_a_record_opens_as_it_was_signed():
    assert verify(SIGNED.raw, JobRequest, RUN, KEY.public) == SIGNED


def test_the_wire_format_is_fixed():
    content = b"\x01\x0bjob-request" + bytes.fromhex(RUN + KEY.public) + b"\x81\xa8sequence\x07"
    assert SIGNED.raw[:-64] == content
    assert SIGNED.digest == "e63e25d1ffb720912f492094703cde2d0f7fb932e6ce81ae503649fc0f91ff2a"


def test_every_changed_byte_and_every_truncation_is_refused():
    for index in range(len(SIGNED.raw)):
        changed = bytearray(SIGNED.raw)
        changed[index] ^= 1
        for raw in (bytes(changed), SIGNED.raw[:index]):
            with pytest.raises(Refused):
                verify(raw, JobRequest, run=None)


@pytest.mark.parametrize(
    ("raw", "reason"),
    [
        (SIGNED.raw[:-1] + bytes([SIGNED.raw[-1] ^ 1]), "forged"),
        (SIGNED.raw + bytes(2000), "oversized"),
        (b"\x02" + SIGNED.raw[1:], "version"),
        (KEY.sign(Pass("0" * 64), RUN).raw, "wrong-kind"),
        (KEY.sign(JobRequest(7), "cd" * 32).raw, "wrong-run"),
        (Key().sign(JobRequest(7), RUN).raw, "wrong-signer"),
        (KEY.sign(JobRequest(-1), RUN).raw, "malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_refusal_names_its_reason(raw, reason):
    with refused(reason):
        verify(raw, JobRequest, RUN, KEY.public)


def test_the_run_id_pins_the_owner():
    run = Run("a", "0" * 64, RECIPE)
    with refused("wrong-run"):
        verify_run(Key().sign(run).raw, KEY.sign(run).digest)


@pytest.mark.parametrize("host", ["a/b", "a@b", "a\n", "", "a b"])
def test_a_host_cannot_bend_a_url(host):
    record = NodeRecord(1, (host,), 1, "0" * 64, (), (), {"cores": 1, "memory": 1}, "0")
    with refused("malformed"):
        verify(KEY.sign(record).raw, NodeRecord)


@given(st.binary(max_size=200))
def test_noise_is_never_a_record(data):
    with pytest.raises(Refused):
        verify(b"\x01\x0bjob-request" + data, JobRequest)


def test_deep_nesting_in_an_unknown_field_is_refused():
    with refused("malformed"):
        open_message(b"\x81\xa1x" + b"\x91" * 1_000_000 + b"\x00")
