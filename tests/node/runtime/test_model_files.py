import json

import pytest

from node.errors import UserError
from node.runtime.model_files import INDEX, weight_files


def lay_out(folder, stems, index=None):
    for stem in stems:
        (folder / f"{stem}.safetensors").touch()
    if index is not None:
        (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    return folder


@pytest.mark.parametrize(
    ("stems", "index", "counted"),
    [
        (["a", "b", "c"], {"x": "c.safetensors", "y": "a.safetensors"}, ["a", "c"]),
        (["a", "model"], {"x": "gone.safetensors"}, ["model"]),
        (["b", "a"], None, ["a", "b"]),
        (["m-00000-of-00001"], None, ["m-00000-of-00001"]),
    ],
)
def test_the_whole_file_counts_or_else_those_in_the_index(tmp_path, stems, index, counted):
    assert [each.stem for each in weight_files(lay_out(tmp_path, stems, index))] == counted


@pytest.mark.parametrize(
    ("stems", "index", "cause"),
    [
        (["a"], {"x": "a.safetensors", "y": "b.safetensors"}, f"lacks b.safetensors, .*{INDEX}"),
        (["m-00001-of-00003", "m-00003-of-00003"], None, "lacks m-00002-of-00003.safetensors"),
        (["a"], {"x": "../a.safetensors"}, "no safetensors file beside it"),
        (["a"], {"x": "pytorch_model.bin"}, "no safetensors file beside it"),
        (["a"], {"x": ["a.safetensors"]}, "no safetensors file beside it"),
        (["a"], [], "has no weight_map"),
    ],
)
def test_a_shard_that_is_absent_or_elsewhere_is_named(tmp_path, stems, index, cause):
    with pytest.raises(UserError, match=cause):
        weight_files(lay_out(tmp_path, stems, index))
