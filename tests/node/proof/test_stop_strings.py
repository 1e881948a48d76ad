from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from node.proof.checks import check_form
from node.proof.rollouts import Completion, Group
from node.proof.stop_strings import StopStrings
from node.protocol.run import Sampling
from node.protocol.tasks import Assignment, Task
from tests.support.templates import STYLES, tokenizer_for

TOKENIZERS = {style: tokenizer_for("", style).backend_tokenizer for style in STYLES}
PIECES = st.sampled_from(["The sum", " is", " ", "\n\n", "12.", "é", "中", "</s>", "a b"])


def spell(style):
    return partial(TOKENIZERS[style].decode, skip_special_tokens=False)


@pytest.mark.parametrize("style", STYLES)
@given(
    st.lists(PIECES, max_size=12).map("".join),
    st.lists(PIECES, min_size=1, max_size=2).map("".join),
)
def test_a_reply_ends_with_the_first_token_after_which_its_text_has_the_string(style, text, stop):
    tokens = TOKENIZERS[style].encode(f"Go{text}").ids
    ends = (n for n in range(len(tokens) + 1) if stop in spell(style)(tokens[:n]))
    assert StopStrings([stop], spell(style)).end_of(tokens) == next(ends, None)


def test_a_string_that_began_in_an_earlier_turn_does_not_count():
    rule = StopStrings(["ab"], lambda tokens: bytes(tokens).decode())
    assert (rule.end_of(b"xabxab"), rule.end_of(b"xabxab", start=2)) == (3, 6)


@pytest.mark.parametrize(
    ("reply", "fault", "is_cut_off"),
    [
        (b"xab", None, False),
        (b"xxxxx", None, True),
        (b"xabxx", "goes on past a stop string", True),
        (b"xxa", "ends early", False),
    ],
)
def test_a_validator_holds_a_reply_to_the_rule(reply, fault, is_cut_off):
    sampling = Sampling(1, 5, 1.0, stop_strings=("ab",))
    group = Group(0, (1,), (Completion(tuple(reply), ()),), ())
    work = Assignment(0, 0, Task((1,), ""), "", (0,))
    found = check_form(work, group, sampling, lambda tokens: bytes(tokens).decode())
    assert (found and found.detail) == (fault and f"sample 0 {fault}")
    assert sampling.cuts_off(reply) == is_cut_off
