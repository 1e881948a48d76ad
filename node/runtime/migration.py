"""Brings a home that an earlier release wrote into today's shapes. No other code knows the old.

Each step is keyed on the version of one file, and takes effect in one rename or one transaction.
So a kill leaves every file either old or new, and the next opening does the rest. The steps work on
plain JSON, TOML and MessagePack, never on today's types, so that they hold as those change. A file
that cannot be read, or is from a newer release, is left for its reader to refuse.
"""

import hashlib
import json
import logging
import sqlite3
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from node.errors import UserError
from node.protocol.fields import MiB
from node.runtime.files import write_atomically
from node.runtime.portable import make_portable
from node.runtime.reading import read_limited
from node.runtime.stored import MAX_STORED_SIZE

Table = dict[str, Any]

_MAX_CONFIG_SIZE = 16 * MiB
_UNREADABLE = (UserError, ValueError, RecursionError)
# What a key meant that a config of version 1 left out, where it now means something else.
_FORMER_DEFAULTS = {"training.ratio": "step", "tasks.graded_by": "worker"}
_POOL_KEYS_IN_DIGEST = ("members_only", "requires", "min_memory_gib", "min_gpu_memory_gib")

log = logging.getLogger(__name__)


def needs_migration(home: Path) -> bool:
    return any(_steps(home))


def migrate(home: Path) -> None:
    """Takes every step that is due. Only the holder of the home's lock may call it."""
    steps = list(_steps(home))
    for path, step in steps:
        try:
            step()
        except (OSError, sqlite3.OperationalError) as error:
            raise UserError(
                f"cannot bring {path} up to date ({error}); nothing is lost, "
                "and the same command goes on once the file can be written"
            ) from error
        except (sqlite3.Error, msgspec.DecodeError, KeyError, TypeError, AttributeError) as error:
            raise UserError(
                f"{path} is damaged ({error!r:.200}); restore it from a backup, "
                "or move its folder out of results/ to give up that run"
            ) from error
    if steps:
        log.info("brought %s up to date; earlier releases can no longer open it", home)


def _steps(home: Path) -> Iterator[tuple[Path, Callable[[], None]]]:
    path = home / "home.json"
    if memory := _of_version_1(path):
        yield path, partial(_memory_to_2, path, memory)
    for folder in sorted(home.glob("results/*/")):
        path = folder / "ledger.sqlite"
        if _version_of_database(path) == 1:
            yield path, partial(_database_to_2, path)
        path = folder / "run.json"
        if run := _of_version_1(path):
            yield path, partial(_run_to_2, path, run)
        # It has no version of its own. It comes after `run.json`, which is made from it.
        path = folder / "config.toml"
        config = _config_in(path)
        if "requires" in config.get("pool", {}):
            yield path, partial(_config_to_2, path, config)


def _memory_to_2(path: Path, memory: Table) -> None:
    """Version 1 counted starts, and gave each the sequence numbers that have it as upper half."""
    starts = memory.pop("starts", 0)
    reserved = (starts + 1) << 32 if isinstance(starts, int) else starts
    write_atomically(path, msgspec.json.encode(memory | {"reserved": reserved, "version": 2}))


def _run_to_2(path: Path, run: Table) -> None:
    """Version 1 knew a run by one digest, if at all. Its settings lay beside it, if anywhere."""
    traces: Table = {"digest": run.pop("origin", "")}
    origin: Table = {"defaults": _FORMER_DEFAULTS, "traces": traces}
    if config := _config_in(path.with_name("config.toml")):
        floor = config["verification"].get("eos_floor", 0.0)
        settings = config | {"pool": {}, "verification": {"eos_floor": floor}}
        if len(msgspec.json.encode(settings)) < MAX_STORED_SIZE // 2:
            origin["settings"] = settings
        origin["defaults"] = {
            key: value for key, value in _FORMER_DEFAULTS.items() if _at(config, key) == value
        }
        traces["pool"] = {key: config["pool"].get(key) for key in _POOL_KEYS_IN_DIGEST}
        versions = _json_in(path.with_name("versions.json"))
        traces["versions"] = {name: str(each) for name, each in versions.items()}
    run.pop("edition", None)
    # Users load these folders, which only transformers 5 could read.
    for pattern in ("model/", "base/", "checkpoints/*/"):
        for model in path.parent.glob(pattern):
            make_portable(model)
    write_atomically(path, msgspec.json.encode(run | {"origin": origin, "version": 2}))


def _config_to_2(path: Path, config: Table) -> None:
    """An owner may start from this copy, so it loses the key that is now refused."""
    del config["pool"]["requires"]
    write_atomically(path, tomli_w.dumps(config).encode())


def _database_to_2(path: Path) -> None:
    with closing(sqlite3.connect(path, isolation_level=None)) as database:
        database.execute("PRAGMA synchronous = FULL")
        database.execute("BEGIN IMMEDIATE")
        for table in (
            "allowances (step INTEGER, key TEXT, allowed INTEGER NOT NULL, "
            "PRIMARY KEY (step, key))",
            "submissions (digest TEXT PRIMARY KEY, record BLOB NOT NULL, parquet BLOB NOT NULL)",
            "waiting (digest TEXT PRIMARY KEY, state BLOB NOT NULL)",
        ):
            database.execute(f"CREATE TABLE IF NOT EXISTS {table}")
        database.execute("DELETE FROM allowances WHERE key = ''")  # Slots that were open to all.
        for (stored,) in database.execute("SELECT progress FROM progress").fetchall():
            progress = msgspec.msgpack.decode(stored)
            if progress.get("slots_from") is None:  # No slots were kept from before the commit.
                progress["slots_from"] = progress["saved"]
            database.execute("UPDATE progress SET progress = ?", [msgspec.msgpack.encode(progress)])
        _drop_outdated_groups(database)
        _members_to_2(database)
        database.execute("PRAGMA user_version = 2")
        database.execute("COMMIT")


def _drop_outdated_groups(database: sqlite3.Connection) -> None:
    """Today's graders would regrade them, and might slash a worker that had graded by version 1."""
    for digest, record in database.execute("SELECT digest, record FROM submissions").fetchall():
        body = msgspec.msgpack.decode(record[2 + record[1] + 64 : -64])  # Within its envelope.
        if body.get("grader_version", 1) == 1:
            for table in ("submissions", "waiting"):
                database.execute(f"DELETE FROM {table} WHERE digest = ?", [digest])


def _members_to_2(database: sqlite3.Connection) -> None:
    """Every ban gets its number, and a receipt stays pending only if its groups were kept."""
    waiting = {digest for (digest,) in database.execute("SELECT digest FROM waiting")}
    rows = database.execute("SELECT key, member FROM members ORDER BY rowid")
    members = {key: msgspec.msgpack.decode(stored) for key, stored in rows}
    bans = max((each.get("ban_number", 0) for each in members.values()), default=0)
    for key, member in members.items():
        if member["slashed"] and not member.get("ban_number"):
            bans += 1
            member["ban_number"] = bans
        for receipt in member["receipts"].values():
            if receipt["outcome"] == "pending" and receipt["submission"] not in waiting:
                receipt |= {"outcome": "stale", "reason": "the trainer was restarted"}
        row = (msgspec.msgpack.encode(member), key)
        database.execute("UPDATE members SET member = ? WHERE key = ?", row)


def digest_of_version_1(
    settings: Table,
    pool: Table,
    model: tuple[str, Mapping[str, str]],
    sources: Sequence[str],
    rewards: Sequence[object],
    environments: Sequence[Mapping[str, str]],
) -> str:
    """The digest that a run of version 1 would have stored, had it been given today's files.

    `model` is its name and the hash of each file, and the others are as in the trainer's
    `Contents`. The digest left out the weights, and every key that was at its default.
    """

    def stated(table: Table, **defaults: object) -> Table:
        return {key: value for key, value in table.items() if defaults.get(key) != value}

    def source(table: Table, content: str = "") -> Table:
        hidden = {"reward": None, "rewards": None} if by_owner else {}
        table = table | hidden | {"source": table.get("source") and content}
        return stated(table, source="", split="train", mix=[], held_out=100, graded_by="worker")

    tasks = settings["tasks"]
    length = settings["length"]
    name, files = model
    by_owner = tasks["graded_by"] == "owner"
    mix = [source(table, rows) for table, rows in zip(tasks["mix"], sources, strict=False)]
    small = sorted(each for each in files.items() if not each[0].endswith(".safetensors"))
    given = [
        settings["name"],
        settings["seed"],
        hashlib.sha256(json.dumps([name, small]).encode()).hexdigest(),
        settings["precision"],
        source(tasks | {"mix": mix}, sources[0]),
        stated(settings["sampling"], group_size=16, temperature=1.0),
        length["targets"],
        length["targets"] and length["sentence"],
        settings["verification"]["eos_floor"],
        {k: sorted(set(v)) if k == "requires" else v for k, v in pool.items() if v},
        *rewards,
    ]
    if settings["training"]["no_signal_weight"] < 1:
        given.append("resting-tasks")
    if "lora" in settings:
        given.append(stated(settings["lora"], alpha=32.0, targets="all-linear"))
    text = json.dumps([*given, *environments], default=str, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def _version_of_database(path: Path) -> int | None:
    if path.is_file():
        with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as database:
            return int(database.execute("PRAGMA user_version").fetchone()[0])
    return None


def _of_version_1(path: Path) -> Table | None:
    found = _json_in(path)
    return found if found.get("version") == 1 else None


def _json_in(path: Path) -> Table:
    with suppress(*_UNREADABLE, msgspec.DecodeError):
        return msgspec.json.decode(read_limited(path, MAX_STORED_SIZE), type=Table)
    return {}


def _config_in(path: Path) -> Table:
    """A run's own copy has every table."""
    with suppress(*_UNREADABLE):
        config = tomllib.loads(read_limited(path, _MAX_CONFIG_SIZE).decode())
        tables = ("tasks", "sampling", "training", "length", "pool", "verification")
        if all(isinstance(config.get(name), dict) for name in tables):
            return config
    return {}


def _at(config: Table, key: str) -> object:
    table, name = key.split(".")
    return config[table].get(name)
