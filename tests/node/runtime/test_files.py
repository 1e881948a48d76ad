import os

import pytest

from node.runtime.files import write_atomically


@pytest.mark.parametrize("durable", [True, False])
def test_only_a_file_is_replaced(tmp_path, durable):
    os.mkfifo(pipe := tmp_path / "pipe")
    with pytest.raises(OSError, match="not a file"):
        write_atomically(pipe, b"x", durable=durable)
    assert [(each.name, each.is_fifo()) for each in tmp_path.iterdir()] == [("pipe", True)]
