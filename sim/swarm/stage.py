"""Starts a scenario's daemons, each at its step, and brings its faults on them."""

import signal
from contextlib import closing
from pathlib import Path

from node.protocol.tickets import Ticket
from node.runtime.home import key_of
from sim.scenarios.loading import Fault, NodeSpec
from sim.swarm.processes import Daemon, Processes
from sim.swarm.progress import RunProgress
from trainer.state.tickets import Tickets
from trainer.tasks.environments import library_environments


class Stage:
    """A scenario's daemons, and the starts and faults that are still to come."""

    def __init__(self, progress: RunProgress, processes: Processes, config: Path) -> None:
        #: The nodes that a fault has killed or frozen.
        self.down: set[str] = set()
        self.bootstraps: dict[str, str] = {}
        self._progress = progress
        scenario = progress.scenario
        self._scenario = scenario
        self._processes = processes
        self._config = config
        home = processes.home("trainer")
        self._ticket = None if scenario.config.pool.public else _ticket_of(home)
        self._certifying = {n.name: _ticket_of(home, True) for n in scenario.nodes if n.certified}
        allowed = (*scenario.plugins, *library_environments(scenario.config.tasks.sources))
        self._plugins = [f"--plugin={each}" for each in allowed]
        cues: list[tuple[int, NodeSpec | Fault]] = [(n.joins_at, n) for n in scenario.nodes]
        cues += [(fault.step, fault) for fault in scenario.faults]
        self._cues = sorted(cues, key=lambda cue: cue[0])

    async def start_bootstraps(self) -> None:
        for number in range(self._scenario.bootstraps):
            name = f"bootstrap-{number + 1}" if number else "bootstrap"
            port = int(self.bootstraps[name].split("/")[4]) if name in self.bootstraps else 0
            daemon = await self._processes.start(
                name, "bootstrap", "start", *self._joining(), port=port
            )
            self.bootstraps[name] = (await daemon.read())["address"]

    async def start_trainer(self, *options: str) -> Daemon:
        arguments = ["start", str(self._config), *options, *self._plugins]
        if any(spec.allow_code for spec in self._scenario.nodes):
            arguments.append("--allow-code")
        if url := self._progress.dashboard:  # One that is open in a browser outlives a crash.
            arguments.append(f"--monitor={url.removeprefix('http://')}")
        return await self._processes.start(
            "trainer", "trainer", *arguments, *self._joining(), ranks=self._scenario.ranks
        )

    async def reach(self, step: int) -> list[str]:
        """Do all that is due by this step, and say what that was."""
        done = []
        while self._cues and self._cues[0][0] <= step:
            _, cue = self._cues.pop(0)
            match cue:
                case NodeSpec():
                    await self._start_node(cue, is_new=True)
                    if cue.joins_at:
                        done.append(f"{cue.name} is started")
                case Fault():
                    await self._inflict(cue)
                    done.append(f"fault: {cue.action} {cue.node}")
        return done

    async def _inflict(self, fault: Fault) -> None:
        names = list(self.bootstraps) if fault.node == "bootstrap" else [fault.node]
        self.down.add(fault.node)
        for daemon in (self._processes.daemons[name] for name in names):
            if fault.action in ("kill", "restart"):
                await daemon.crash()
            else:
                daemon.send(signal.SIGSTOP if fault.action == "freeze" else signal.SIGCONT)
        if fault.action == "restart" and fault.node == "bootstrap":
            await self.start_bootstraps()
        elif fault.action == "restart":
            (spec,) = (each for each in self._scenario.nodes if each.name == fault.node)
            await self._start_node(spec, is_new=False)
        if fault.action in ("restart", "thaw"):
            self.down.remove(fault.node)

    async def _start_node(self, spec: NodeSpec, is_new: bool) -> None:
        options = ["--role", spec.role, f"--name={spec.name}", "--share-log", *self._plugins]
        if spec.allow_code:
            options.append("--allow-code")
        if spec.outbound_only:
            options.append("--outbound-only")
        if spec.max_upload:
            options.append(f"--max-upload={spec.max_upload}")
        if ticket := self._certifying.get(spec.name, self._ticket):
            options.append(f"--ticket={ticket}")
        if is_new:  # One that is restarted has only what its home remembers.
            options += self._joining()
        if is_new and "bootstrap" in self.down:  # Any node that serves is an entry to the DHT.
            statuses = self._progress.statuses.items()
            live = [s.address for name, s in statuses if s.reachable and name not in self.down]
            options += [f"--bootstrap={each}" for each in live[-2:]]
        behaviour = self._scenario.behaviour_of(spec)
        await self._processes.start(
            spec.name, "node", "start", *options, behaviour=behaviour, speed=spec.tokens_per_second
        )

    def _joining(self) -> list[str]:
        return [f"--bootstrap={address}" for address in self.bootstraps.values()]


def _ticket_of(trainers_home: Path, certifies: bool = False) -> str:
    """It is made early, so that nodes can start while the trainer loads its model."""
    owner = key_of(trainers_home).public
    with closing(Tickets(trainers_home, owner)) as tickets:
        issued = tickets.issue(True, 1, None) if certifies else tickets.standing()
        return Ticket(owner, (), issued.secret).text()
