import json

import pytest
import torch
from safetensors.torch import load_file

from node.proof.polynomial import Distance, is_well_formed
from node.proof.toploc import build_proofs, compare
from tests.support.data import outside


@pytest.mark.parametrize("name", ["one_chunk", "ragged_tail", "one_token", "smaller_modulus"])
def test_proofs_and_distances_equal_those_of_the_toploc_package(name):
    expected = json.loads(outside("toploc-vectors.json").read_text())[name]
    tensors = load_file(outside("toploc-vectors.safetensors"))
    proofs = build_proofs(tensors[name])
    assert [proof.hex() for proof in proofs] == expected["proofs"]
    distances = compare(tensors[f"{name}.jittered"].split(32), proofs)
    assert [
        [each.exponent_mismatches, round(each.mantissa_mean, 4), each.mantissa_median]
        for each in distances
    ] == [list(each.values()) for each in expected["jittered"]]


@pytest.mark.parametrize("shape", [(1, 64), (1, 1), (33, 100), (64, 4096)])
def test_a_proof_matches_its_own_hidden_states_exactly(shape):
    hidden = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    proofs = build_proofs(hidden)
    assert all(map(is_well_formed, proofs))
    assert set(compare(hidden.split(32), proofs)) == {Distance(0, 0.0, 0.0)}


def test_flipped_signs_do_not_pass():
    hidden = torch.randn(32, 64, generator=torch.Generator().manual_seed(0))
    assert compare([-hidden], build_proofs(hidden)) == [Distance(128, 128.0, 128.0)]


@pytest.mark.parametrize(
    "proof", [bytes(258), b"\x00\x01" + bytes(256), b"\xff" * 258, b"\xff\xd9"]
)
def test_impossible_proofs_are_recognised(proof):
    assert not is_well_formed(proof)


def test_no_tokens_give_no_proofs_and_a_wrong_shape_says_so():
    assert build_proofs(torch.empty(0, 64)) == []
    with pytest.raises(ValueError, match=r"\[tokens, width\]"):
        build_proofs(torch.zeros(1, 2, 3))
