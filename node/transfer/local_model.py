"""Where a base model is on this machine: a folder that the user names, or Hugging Face's cache."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_WEIGHTS = {
    # Not the `consolidated.safetensors` in which Mistral has the same weights again.
    "allow_patterns": ["model*.safetensors", "model.safetensors.index.json"],
    "ignore_patterns": "*/*",
}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class BaseModelOptions:
    """Where the user allows the base model to come from. By default, only from the cache."""

    folder: Path | None = None
    may_download: bool = False


def in_cache(name: str, revision: str = "") -> Path | None:
    """The folder is named after the revision. The library refuses a name that is a path."""
    from huggingface_hub import try_to_load_from_cache

    for file in ("model.safetensors", "model.safetensors.index.json"):
        with suppress(OSError, ValueError):
            path = try_to_load_from_cache(name, file, revision=revision or None)
            if isinstance(path, str):
                return Path(path).parent
    return None


def download(name: str, revision: str, most: int) -> Path | None:
    """Its weights, if they have at most this many bytes. The user's token is not sent."""
    from huggingface_hub import snapshot_download

    wanted = {"revision": revision, "token": False, **_WEIGHTS}
    try:
        files = snapshot_download(name, dry_run=True, **wanted)  # type: ignore[call-overload]
        size = sum(file.file_size for file in files)
        if size > most:
            raise ValueError(f"it has {size / 1e9:.3g} GB, far more than the run's model")
        log.info("downloading %s from Hugging Face: %.0f MB", name, size / 1e6)
        return Path(snapshot_download(name, **wanted))  # type: ignore[call-overload]
    except Exception as error:  # The library's errors have no common base.
        cause = str(error).strip().partition("\n")[0]
        log.warning("the base model will come from peers, not from Hugging Face: %.200s", cause)
        return None
