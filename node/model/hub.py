"""The name of a model on Hugging Face, which may end in `@REVISION`. No torch."""

from pathlib import Path


def is_folder(name: str) -> bool:
    return Path(name).is_absolute() or Path(name).expanduser().is_dir()


def split_revision(name: str) -> tuple[str, str]:
    """The name, and its branch, tag or commit. A folder has none, whatever it is called."""
    if is_folder(name):
        return name, ""
    repository, _, revision = name.partition("@")
    return repository, revision


def name_of_snapshot(folder: Path) -> str:
    """The NAME@REVISION of a folder in Hugging Face's cache, and for any other, nothing."""
    match folder.resolve().parts[-3:]:
        case (model, "snapshots", revision) if model.startswith("models--"):
            return f"{model.removeprefix('models--').replace('--', '/')}@{revision}"
    return ""
