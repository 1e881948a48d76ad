"""From a model's name to its folder, by way of Hugging Face if need be."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm

from node.errors import UserError
from node.model.hub import split_revision
from node.runtime.model_files import ADAPTER_WEIGHTS, INDEX, WHOLE, indexed_files, indexed_size
from node.runtime.watchdog import measuring, patiently, report_bytes

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_LOG_IN = "log in with 'hf auth login', or set HF_TOKEN"


class _Reporter(tqdm):
    """Takes the place of the library's bars, and draws nothing.

    The library adds to the total only as it begins each file, so a model of many is `expected`.
    """

    expected = 0

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]
        # A second bar counts the bytes on the wire, which a cache or compression makes fewer.
        self._counts_files = options.get("name") == "huggingface_hub.snapshot_download"

    def update(self, n: float | None = 1) -> None:
        if self._counts_files:
            self.n += n or 0
            report_bytes(
                "downloading the model", int(self.n), max(self.expected, int(self.total or 0))
            )


def find_model(name: str, with_weights: bool = True) -> Path:
    """The folder of this name, or else the Hugging Face model, downloaded at any `@REVISION`.

    Only the weights that transformers would read are fetched. Mistral's are there in two formats.
    """
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    repository, revision = split_revision(name)
    single = [WHOLE, ADAPTER_WEIGHTS] if with_weights else []
    folder = _download(name, repository, revision, [*_SMALL_FILES, *single])
    if with_weights and not any((folder / each).exists() for each in single):
        _download(name, repository, folder.name, *_shards_of(folder))
    return folder


def _shards_of(folder: Path) -> tuple[list[str], int]:
    """Their names or a pattern, and the bytes that the folder is known to lack of them."""
    index = folder / INDEX
    if not index.exists():
        return ["*.safetensors"], 0
    shards = sorted(indexed_files(index))
    there = [folder / each for each in shards if (folder / each).exists()]
    return shards, indexed_size(index) - sum(each.stat().st_size for each in there)


def _download(name: str, repository: str, revision: str, wanted: list[str], size: int = 0) -> Path:
    class Reporter(_Reporter):
        expected = size

    try:
        with patiently(), measuring():
            return Path(
                snapshot_download(
                    repository,
                    revision=revision or None,
                    allow_patterns=wanted,
                    ignore_patterns=["*/*"],
                    tqdm_class=Reporter,
                )
            )
    except GatedRepoError as error:
        raise UserError(
            f"the model {name!r} is gated; accept its terms at "
            f"https://huggingface.co/{repository}, and then {_LOG_IN}"
        ) from error
    except RepositoryNotFoundError as error:
        raise UserError(
            f"cannot load the model {name!r}: it is not a folder, and Hugging Face has none of "
            f"that name; if it is private, {_LOG_IN}"
        ) from error
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(
            f"cannot load the model {name!r}: it is not a folder, "
            f"and Hugging Face did not give it ({cause})"
        ) from error
