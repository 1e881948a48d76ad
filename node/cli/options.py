"""The options that several commands share, checked before anything starts."""

import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from node import commands
from node.cli.command import BootstrapOption, HomeOption, ListenOption, takes
from node.dht.multiaddrs import check_announce, check_bootstraps, choose_endpoint
from node.engines.choice import EngineChoice, choose_engine, installed_vllm
from node.errors import UserError
from node.net.blocklist import Blocklist
from node.protocol.tickets import TICKET_VARIABLE, Ticket, read_ticket
from node.runtime.addresses import Endpoint
from node.runtime.hardware import check_device, detect_hardware, use_device
from node.runtime.home import Home, default_home
from node.runtime.unusable_cards import why_card_is_unusable
from node.settings import Settings

log = logging.getLogger(__name__)

AnnounceOption = Annotated[
    str | None,
    typer.Option(metavar="MULTIADDR", help="The address and port that are forwarded to --listen."),
]
MonitorOption = Annotated[
    str,
    typer.Option(metavar="HOST:PORT", help="Where /metrics, /health and any dashboard are served."),
]


@dataclass(frozen=True)
class JoinOptions:
    """Where a daemon keeps its state, and how it meets its peers."""

    home: HomeOption = None
    bootstrap: BootstrapOption = None
    listen: ListenOption = None
    https_port: Annotated[
        int,
        typer.Option(
            min=0, max=65535, metavar="PORT", help="On the host of --listen. 0 picks one."
        ),
    ] = 0
    announce: AnnounceOption = None
    outbound_only: Annotated[
        bool, typer.Option("--outbound-only", help="Serve nothing, and let no worker see you.")
    ] = False
    upnp: Annotated[
        bool, typer.Option("--upnp", help="Ask your router to forward this node's two ports.")
    ] = False
    monitor: MonitorOption = "127.0.0.1:0"
    max_upload: Annotated[
        float | None, typer.Option(metavar="MBIT", help="Send at most this many Mbit/s.")
    ] = None
    max_disk: Annotated[
        float | None, typer.Option(metavar="GB", help="Keep at most this many GB of checkpoints.")
    ] = None
    block: Annotated[
        list[str] | None,
        typer.Option(metavar="PEER", help="A key, IP address or network to shun. Repeatable."),
    ] = None

    def by(self, ticket: Ticket | None) -> "JoinOptions":
        """These options, with the ticket's bootstraps after any that were given.

        An empty address stands for none.
        """
        named = list(self.bootstrap or ())
        if ticket:
            named += ticket.bootstraps
        return replace(self, bootstrap=list(dict.fromkeys(filter(None, named))))

    def home_of(self, command: str) -> Path:
        return self.home or default_home(command)

    @contextmanager
    def open(self, command: str) -> Iterator[Settings]:
        given = check_bootstraps(self.bootstrap or [])
        blocklist = Blocklist(self.block or [])
        # Below 1 Mbit/s, peers would give up on a shard before it had arrived.
        if self.max_upload is not None and not 1 <= self.max_upload < math.inf:
            raise UserError("--max-upload takes a number of Mbit/s, at least 1")
        if self.max_disk is not None and not 0 < self.max_disk < math.inf:
            raise UserError("--max-disk takes a number of GB above 0")
        announce = check_announce(self.announce) if self.announce else None
        if announce and (self.outbound_only or not self.https_port or not self.listen):
            raise UserError(
                "--announce needs --listen and --https-port, with both ports forwarded, "
                "and cannot go with --outbound-only"
            )
        if self.upnp and (self.outbound_only or announce):
            raise UserError("--upnp cannot go with --outbound-only or --announce")
        monitor = check_monitor(self.monitor)
        with Home(self.home_of(command)) as home:
            is_default = home.path == default_home(command)
            commands.invocation.home = "" if is_default else str(home.path)
            if not monitor.port and home.dashboard_port:
                monitor = _as_before(monitor, home.dashboard_port, "the dashboard has moved")
            bootstraps = home.bootstraps(given)
            endpoint = choose_endpoint(self.listen, bootstraps)
            if not bootstraps and not endpoint.port and home.port:
                # A trainer with no bootstrap is its friends', and they know only its address.
                endpoint = _as_before(endpoint, home.port, "friends will need the new address")
            settings = Settings(
                home=home,
                bootstraps=bootstraps,
                endpoint=Endpoint("127.0.0.1", 0) if self.outbound_only else endpoint,
                https_port=self.https_port,
                announce=announce,
                outbound_only=self.outbound_only,
                monitor=monitor,
                max_upload=None if self.max_upload is None else self.max_upload * 1e6 / 8,
                max_disk=None if self.max_disk is None else int(self.max_disk * 1e9),
                blocklist=blocklist,
                maps_ports=self.upnp,
            )
            if self.outbound_only:
                settings.require_bootstrap()
            yield settings


def _as_before(endpoint: Endpoint, port: int, warning: str) -> Endpoint:
    """The endpoint with the port that it had last time, if that is free."""
    try:
        before = Endpoint(endpoint.host, port)
        before.bind().close()
    except (UserError, OverflowError) as error:
        log.warning("%s: %s", warning, error)
        return endpoint
    return before


def check_monitor(text: str) -> Endpoint:
    host, _, port = text.rpartition(":")
    if not (port.isdecimal() and int(port) < 65536):
        raise UserError(f"bad --monitor address {text!r}; expected one like 127.0.0.1:9100")
    return Endpoint(host.strip("[]").replace("localhost", "") or "127.0.0.1", int(port))


joins = takes("options", JoinOptions)

TicketOption = Annotated[
    str | None,
    typer.Option(
        "--ticket",
        metavar="TICKET",
        envvar=TICKET_VARIABLE,
        help="From the owner of a private run.",
    ),
]


def check_ticket(text: str | None) -> Ticket | None:
    os.environ.pop(TICKET_VARIABLE, None)  # Children run plug-ins, which have no need of it.
    return None if text is None else read_ticket(text)


AllowCodeOption = Annotated[
    bool, typer.Option("--allow-code", help="Run model-written code, in a bubblewrap sandbox.")
]
PluginOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE.py:NAME",
        help="A reward function, task generator or environment; or LIBRARY:ID. Repeatable.",
    ),
]
DeviceOption = Annotated[
    str, typer.Option(metavar="NAME", help="auto, cpu, cuda, cuda:N, mps or xpu.")
]
EngineOption = Annotated[
    Literal["auto", "torch", "vllm"],
    typer.Option(help="What generates. auto: vLLM if it is installed and there is a GPU."),
]


@dataclass(frozen=True)
class DeviceOptions:
    """Where a model computes."""

    device: DeviceOption = "auto"
    max_memory: Annotated[
        float | None,
        typer.Option(
            metavar="GB", help="Of the device. A larger model is checked a layer at a time."
        ),
    ] = None

    def choose(self) -> EngineChoice:
        """The torch engine. From here on, this process and its children see only the device."""
        return EngineChoice(device=use_device(self._usable()), max_memory=self._bytes())

    def choose_beside_ranks(self) -> EngineChoice:
        """As `choose`, but the other cards stay visible, since torchrun's ranks need them."""
        check_device(self.device)
        return EngineChoice(device=self._usable(), max_memory=self._bytes())

    def _usable(self) -> str:
        """The device that was asked for. In place of a card that torch cannot use, auto is cpu."""
        problem = why_card_is_unusable() if self.device.startswith(("auto", "cuda")) else None
        if not problem:
            return self.device
        if self.device != "auto":
            raise UserError(problem)
        log.warning("computing on the CPU, since %s", problem)
        return "cpu"

    def _bytes(self) -> int | None:
        if self.max_memory is not None and not 1e-3 <= self.max_memory < 1e9:
            raise UserError("--max-memory takes a number of GB, such as 7.5")
        return None if self.max_memory is None else int(self.max_memory * 1e9)


@dataclass(frozen=True)
class EngineOptions(DeviceOptions):
    """Where a model computes, and what generates with it."""

    engine: EngineOption = "auto"
    tensor_parallel: Annotated[
        int, typer.Option(min=1, metavar="N", help="GPUs that vLLM splits the model over.")
    ] = 1
    gpu_share: Annotated[
        float | None,
        typer.Option(metavar="SHARE", help="Of each GPU's memory. Default: 0.9 of what is free."),
    ] = None

    def choose_engine(self) -> EngineChoice:
        """As `choose`, with the engine that was asked for."""
        if self.gpu_share is not None and not 0 < self.gpu_share <= 1:
            raise UserError("--gpu-share takes a share above 0 and up to 1, such as 0.5")
        device = use_device(self._usable(), self.tensor_parallel)
        limit = self._bytes()
        found = choose_engine(
            self.engine, self.tensor_parallel, detect_hardware(), installed_vllm()
        )
        if found.name == "torch" and self.gpu_share is not None:
            memory = detect_hardware().gpu_memory
            if not memory:
                raise UserError("--gpu-share needs a GPU; --max-memory limits any device")
            share = int(self.gpu_share * memory)
            limit = min(share, limit or share)
        return replace(found, device=device, max_memory=limit, gpu_share=self.gpu_share)
