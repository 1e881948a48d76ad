"""One libtorrent or shardcast host of `broadcast.py`, which runs this inside a namespace.

It prints a line when it is ready. A downloader then waits for a line, and prints one when done.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path


def say() -> None:
    print("{}", flush=True)


def libtorrent(
    origin: bool, file: Path, folder: Path, own: str, others: list[str], super_seeding: bool = False
) -> None:
    import libtorrent as lt

    session = lt.session(
        {
            "listen_interfaces": f"{own}:6881",
            "dht_bootstrap_nodes": "",
            **dict.fromkeys(["enable_dht", "enable_lsd", "enable_upnp", "enable_natpmp"], False),
            # TCP, small pieces, short queues of requests and no choking were its fastest settings.
            **dict.fromkeys(["enable_incoming_utp", "enable_outgoing_utp"], False),
            "unchoke_slots_limit": -1,
            "request_queue_time": 1,
            "max_out_request_queue": 250,
            "max_allowed_in_request_queue": 5000,
            "max_queued_disk_bytes": 64 << 20,
            "send_buffer_watermark": 8 << 20,
            "send_buffer_watermark_factor": 150,
            "torrent_connect_boost": 100,
            # Until the clock starts, no peer wants anything of another.
            "close_redundant_connections": False,
        }
    )
    torrent = file.parents[1] / "file.torrent"
    if origin:
        maker = lt.create_torrent(lt.list_files(str(file)), 256 << 10, lt.create_torrent.v1_only)
        lt.set_piece_hashes(maker, str(file.parent))
        torrent.write_bytes(lt.bencode(maker.generate()))
    settings = lt.load_torrent_file(str(torrent))
    settings.save_path = str(file.parent if origin else folder)
    settings.flags &= ~(lt.torrent_flags.auto_managed | lt.torrent_flags.paused)
    if not origin:
        settings.flags |= lt.torrent_flags.upload_mode
    elif super_seeding:
        settings.flags |= lt.torrent_flags.super_seeding
    handle = session.add_torrent(settings)
    if not origin:
        while handle.status().state != lt.torrent_status.downloading:
            time.sleep(0.02)
        for address in others:
            handle.connect_peer((address, 6881))
        while handle.status().num_peers < len(others):
            time.sleep(0.02)
        say()
        input()
        handle.unset_flags(lt.torrent_flags.upload_mode)
    while not handle.status().is_seeding:
        time.sleep(0.02)
    say()
    sys.stdin.read()


def shardcast(origin: bool, file: Path, folder: Path, own: str, others: list[str]) -> None:
    os.environ["SHARDCAST_LOG_LEVEL"] = "ERROR"
    import shardcast
    from shardcast import client, server

    server.get_local_ip = lambda: own  # It would find that out by dialling a private address.
    client._ensure_wget_installed = lambda: None  # It would run apt.
    client.__file__ = str(folder / "shardcast" / "client.py")  # It writes beside its own code.
    folder.mkdir()
    if origin:
        (folder / "data1.bin").write_bytes(os.urandom(1 << 20))
        shardcast.initialize(str(folder), 8000)
        shardcast.broadcast(str(file))
    else:
        node = shardcast.ClientNode([f"http://{others[0]}:8000"], str(folder))
        say()
        input()
        assert node.download_version("v1", str(folder / file.name))
    say()
    sys.stdin.read()


if __name__ == "__main__":
    name, role, file, folder, own, *others = sys.argv[1:]
    peers: dict[str, Callable[..., None]] = {
        "libtorrent": libtorrent,
        "super-seeding": partial(libtorrent, super_seeding=True),
        "shardcast": shardcast,
    }
    peers[name](role == "origin", Path(file), Path(folder), own, others)
