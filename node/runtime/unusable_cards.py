"""Why an NVIDIA card cannot be used, and what mends it. No torch: it reads which build is there.

torch itself would only take the CPU, and say nothing.
"""

import importlib.util
import runpy
from pathlib import Path

import pynvml

from node.runtime.hardware import visible_cards

_REINSTALL = "uv pip install --reinstall-package torch --torch-backend={} torch"
# From each release of CUDA on, torch's builds have no kernels below this compute capability.
_OLDEST_CARDS = {(0, 0): (5, 0), (12, 8): (7, 0), (13, 0): (7, 5)}
# The RTX 50 series and its data centre's twins, and the first CUDA that knows them.
_BLACKWELL = (10, 0)
_BLACKWELL_CUDA = (12, 8)
_DRIVER_FAULTS = {
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: "the driver has been updated; restart the machine",
    pynvml.NVML_ERROR_NO_PERMISSION: "this user may not use it; add the user to the group video",
    pynvml.NVML_ERROR_GPU_IS_LOST: "the driver has lost the card; restart the machine",
}

Release = tuple[int, ...]


def why_card_is_unusable() -> str | None:
    """None if the card that would compute can, or if there is no card, or no torch."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        # Without its library or its kernel module, a machine has most likely no card.
        if error.value in (
            pynvml.NVML_ERROR_LIBRARY_NOT_FOUND,
            pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
        ):
            return None
        fault = _DRIVER_FAULTS.get(error.value, f"{error}; see what nvidia-smi says")
        return f"NVIDIA's driver does not answer: {fault}"
    cards = visible_cards()
    torch = importlib.util.find_spec("torch")
    if not (cards and torch and torch.origin):
        return None
    build = runpy.run_path(str(Path(torch.origin).with_name("version.py")))["cuda"]
    driver = pynvml.nvmlSystemGetCudaDriverVersion()
    cause = mismatch(
        build and tuple(map(int, build.split("."))),
        (driver // 1000, driver % 1000 // 10),
        cards[0].capability,
    )
    return cause and f"torch cannot use the {cards[0].name}: {cause}"


def mismatch(build: Release | None, driver: Release, card: Release | None) -> str | None:
    """Between torch's CUDA, the newest CUDA of the driver, and the card's compute capability."""
    is_old = card and card < max(_OLDEST_CARDS.values())
    mend = _REINSTALL.format("cu126" if is_old else "auto")
    if card and card < min(_OLDEST_CARDS.values()):
        return "no build of torch supports so old a card"
    if build is None:
        return f"this torch is built without CUDA; run: {mend}"
    built_for = f"this torch is built for CUDA {build[0]}.{build[1]}"
    if driver[0] < build[0]:
        has = f"the driver has {driver[0]}.{driver[1]}"
        return f"{built_for}, and {has}; update the driver, or run: {mend}"
    oldest = max(least for since, least in _OLDEST_CARDS.items() if build >= since)
    if card and (card < oldest or (card >= _BLACKWELL and build < _BLACKWELL_CUDA)):
        return f"{built_for}, with no kernels for this card; run: {mend}"
    return None
