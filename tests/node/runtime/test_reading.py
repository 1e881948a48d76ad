"""The limits, as each reader of a model's files applies them."""

import os

import pytest

from node.errors import UserError
from node.model.loading import safe_settings
from node.runtime.nesting import MAX_DEPTH, parse_json
from node.transfer.layout import cut_file
from tests.support.damage import DEEP


def test_the_stated_depth_is_exact():
    assert parse_json("[" * MAX_DEPTH + "]" * MAX_DEPTH)
    with pytest.raises(ValueError, match="more than 100 levels"):
        parse_json("[" * (MAX_DEPTH + 1) + "]" * (MAX_DEPTH + 1))


@pytest.mark.parametrize("depth", [600, 100_000])
def test_a_deep_or_huge_model_config_is_refused(tmp_path, depth):
    path = tmp_path / "config.json"
    path.write_text(f'{{"model_type": "qwen2", "x": {"[" * depth}{"]" * depth}}}')
    with pytest.raises(UserError, match=r"config\.json: nested more than"):
        safe_settings(tmp_path)
    os.truncate(path, 1 << 30)
    with pytest.raises(UserError, match=r"config\.json is over the limit of 16 MiB"):
        safe_settings(tmp_path)


@pytest.mark.parametrize(
    ("header", "length", "cause"),
    [
        (DEEP, None, "nested more than"),
        ('{"a": {"data_offsets": [0, 1e999]}}', None, "infinity"),
        ("{}", 1 << 40, "over the limit of 64 MiB"),
    ],
    ids=["deep", "infinite", "huge"],
)
def test_an_odd_safetensors_header_is_refused(tmp_path, header, length, cause):
    path = tmp_path / "model.safetensors"
    path.write_bytes((length or len(header)).to_bytes(8, "little") + header.encode())
    with pytest.raises(UserError, match=rf"model\.safetensors is not .*{cause}"):
        cut_file(path, 1 << 20)
