import pytest

from node.errors import DiskFull
from node.runtime.folders import export_folder, link_folder, remove_export, update_folder
from tests.support.weights import read_files, write_files


def model(step):
    return {"config.json": b"{}", "model.safetensors": bytes([step]) * 50_000}


@pytest.fixture
def steps(tmp_path):
    return [write_files(tmp_path / f"step-{step}", model(step)) for step in range(2)]


@pytest.mark.parametrize("copy", [export_folder, update_folder])
def test_editing_a_copy_leaves_the_original_alone(steps, tmp_path, copy):
    out = tmp_path / "out"
    copy(steps[0], out)
    for path in out.iterdir():
        with path.open("r+b") as file:
            file.write(b"edited")
    assert read_files(steps[0]) == model(0)


def test_weights_that_are_shared_are_read_only(steps, tmp_path):
    link_folder(steps[0], tmp_path / "out")
    shared = (tmp_path / "out" / "model.safetensors").stat()
    assert (shared.st_nlink, shared.st_mode & 0o222) == (2, 0)


def test_what_a_user_added_or_edited_outlives_an_update_and_a_removal(steps, tmp_path):
    out = tmp_path / "out"
    update_folder(steps[0], out)
    added = {"README.md": b"mine", "quantised.safetensors": b"mine"}
    for name, data in (added | {"config.json": b"edited"}).items():
        (out / name).write_bytes(data)
    for _ in range(2):
        update_folder(steps[1], out)
    added["config.json.old-1"] = b"edited"
    assert read_files(out) == model(1) | added
    remove_export(out, like=steps[0])
    assert read_files(out) == added


@pytest.mark.parametrize("copy", [export_folder, update_folder])
def test_a_full_disk_leaves_the_old_folder_whole(steps, disk, copy):
    out = disk.path / "out"
    copy(steps[0], out)
    disk.fill(but=20_000)
    with pytest.raises(DiskFull):
        copy(steps[1], out)
    assert (read_files(out), len(list(disk.path.iterdir()))) == (model(0), 2)
