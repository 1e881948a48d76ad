"""`intellect-trainer publish`: serve the checkpoints that another trainer writes to a folder."""

import asyncio
import logging
import os
import re
import secrets
import shutil
import time
from functools import partial
from pathlib import Path

import msgspec

from node.errors import UserError
from node.network import Network, open_network
from node.protocol.envelope import RunKey, verify
from node.protocol.fields import GiB, digest_of
from node.protocol.manifest import FILE_NAME
from node.protocol.pool import Heartbeat
from node.protocol.run import Run, RunId
from node.runtime.concurrency import background
from node.runtime.disk import wait_for_room
from node.runtime.files import write_atomically
from node.runtime.model_files import weight_files
from node.runtime.output import emit
from node.runtime.stored import read_json
from node.settings import Settings
from node.transfer.checkpoints import Checkpoints
from node.transfer.layout import cut_file
from trainer.config import PoolConfig
from trainer.pool.membership.commands import Commands
from trainer.pool.membership.members import Pool
from trainer.publishing.base_model import BaseOffer
from trainer.publishing.cumulative import CumulativeDeltas
from trainer.publishing.publisher import Publisher, build_publisher
from trainer.service.dispatch import Dispatch
from trainer.service.heartbeats import Heartbeats
from trainer.service.relays import build_relays, join_as_owner

# By the start of a folder's name, the file that is written last.
_MARKERS = {"step_": "stable", "checkpoint-": "trainer_state.json"}
_SCAN_SECONDS = 0.2

log = logging.getLogger(__name__)


class _State(msgspec.Struct):
    """Lets the same command carry on with the same run. `versions` are the base's and later."""

    run: bytes
    epoch: int = 0
    step: int = -1
    versions: list[str] = []
    version: int = 1


async def run_publisher(
    settings: Settings, folder: Path, invited: list[str], as_json: bool
) -> None:
    async with open_network(settings) as network:
        await _publish(network, folder, invited, as_json)


async def _publish(network: Network, folder: Path, invited: list[str], as_json: bool) -> None:
    home = network.home
    # Whether a run is for members only is part of its id.
    name = digest_of(os.fsencode(folder) + bytes([bool(invited)]))[:16]
    path = home.path / f"published-{name}.json"
    state = read_json(path, _State)
    if state is None:
        title = folder.name.encode(errors="replace").decode()[:64]
        state = _State(home.key.sign(Run(title, secrets.token_hex(32), None, bool(invited))).raw)
        write_atomically(path, msgspec.json.encode(state))
    run = verify(state.run, Run)
    contact = network.new_contact(RunId(run.digest, run.signer), is_listed=True)
    swarm = await network.open_swarm(run, contact)
    checkpoints = swarm.new_checkpoints(spare=1)
    publisher = build_publisher(
        home, swarm, checkpoints, offer=BaseOffer(keeps_first=True), is_public=True
    )
    key = RunKey(home.key, swarm.run.digest)
    cumulative_deltas = CumulativeDeltas(
        key, swarm, publisher.base_history, checkpoints, publisher.announce
    )
    _resume(state, publisher)

    pool = Pool(
        swarm.run,
        home.key.seed,
        (),
        PoolConfig(public=True, invited=tuple(invited)),
        time.monotonic,
    )
    dispatch = Dispatch(
        key, {Heartbeat.KIND: Heartbeats(key, swarm.heads, pool, Commands()).answer}
    )
    relays = build_relays(swarm, pool, dispatch.answer)
    address = network.address
    text = f"Ready. Run {key.run} at {address}"
    emit(as_json, text, address=address, run=key.run, monitor=network.monitor.url)
    await join_as_owner(network, relays, key.run)
    async with (
        network.serve(swarm, ("trainer",), dispatch.answer, relays=relays),
        background(checkpoints.keep_up(), relays.attend(), cumulative_deltas.run()),
    ):
        while True:
            step, source = await _next_step(folder, state.step)
            state.step = step
            take = partial(_copy, source, home.path / "scratch", checkpoints)
            if copy := await wait_for_room(take, home.path):
                manifest = (await wait_for_room(partial(publisher.add, copy, step), copy)).body
                state.versions = [each.digest for each in publisher.versions]
                write_atomically(path, msgspec.json.encode(state))
                publisher.announce()
                sizes = {"size": manifest.size, "delta_bytes": manifest.delta_size}
                text = f"step {step}: {manifest.size / 1e6:.1f} MB"
                text += f", delta {manifest.delta_size / 1e6:.2f} MB" if manifest.parent else ""
                emit(as_json, text, event="published", step=step, **sizes)


def _resume(state: _State, publisher: Publisher) -> None:
    if state.versions and publisher.resume(state.versions):
        log.info("carrying on after step %d; earlier steps are not published again", state.step)
    elif state.versions:
        log.warning("the stored checkpoints are damaged; starting afresh from step %d", state.step)
        state.epoch, state.step, state.versions = state.epoch + 1, state.step - 1, []
    publisher.epoch = state.epoch


async def _next_step(folder: Path, after: int) -> tuple[int, Path]:
    while True:
        steps = [
            (int(match[1]), marker.parent)
            for start, name in _MARKERS.items()
            for marker in folder.glob(f"{start}*/{name}")
            if (match := re.fullmatch(rf"{start}([0-9]{{1,15}})", marker.parent.name))
        ]
        if later := [each for each in steps if each[0] > after]:
            return min(later)
        await asyncio.sleep(_SCAN_SECONDS)


async def _copy(source: Path, target: Path, checkpoints: Checkpoints) -> Path | None:
    """A copy of the model's files, since the trainer may delete or overwrite its own."""
    await asyncio.to_thread(shutil.rmtree, target, ignore_errors=True)
    target.mkdir()
    (marker,) = (name for start, name in _MARKERS.items() if source.name.startswith(start))
    try:
        paths = sorted(path for path in source.iterdir() if path.name != marker)
        files = [path for path in paths if re.match(FILE_NAME, path.name) and path.is_file()]
        if not any(path.suffix == ".safetensors" for path in files):
            raise UserError(f"{source} has no .safetensors file; pickles are never published")
        if len({path.name.lower() for path in files}) < len(files):
            raise UserError(f"{source} has files whose names differ only in case")
        for path in weight_files(source):
            if path not in files:
                raise UserError(f"{path} is part of the model, but its name cannot be published")
        if others := [path.name for path in paths if path not in files]:
            log.info("%s: left out %s", source.name, ", ".join(others))
        for path in files:
            cut_file(path, GiB)  # Here, an error names the user's file and not the copy.
        await checkpoints.make_room(sum(path.stat().st_size for path in files))
        for path in files:
            await asyncio.to_thread(shutil.copyfile, path, target / path.name)
    except (FileNotFoundError, UserError) as error:
        if isinstance(error, UserError) and (source / marker).exists():
            raise
        log.warning("%s was deleted before it could be published", source)
        return None
    return target
