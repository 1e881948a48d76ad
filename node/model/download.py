"""From a model's name to its folder, by way of Hugging Face if need be."""

from pathlib import Path

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from node.errors import UserError
from node.model.hub import split_revision
from node.runtime.model_files import ADAPTER_WEIGHTS, INDEX, WHOLE, indexed_files
from node.runtime.watchdog import patiently

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model"]
_LOG_IN = "log in with 'hf auth login', or set HF_TOKEN"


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
        shards = indexed_files(folder / INDEX) if (folder / INDEX).exists() else {"*.safetensors"}
        _download(name, repository, folder.name, sorted(shards))
    return folder


def _download(name: str, repository: str, revision: str, wanted: list[str]) -> Path:
    try:
        with patiently():
            return Path(
                snapshot_download(
                    repository,
                    revision=revision or None,
                    allow_patterns=wanted,
                    ignore_patterns=["*/*"],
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
