"""The one line that a friend needs in order to join an owner."""

import shlex
from pathlib import Path

from node.network import Network
from node.protocol.envelope import Signed
from node.protocol.episodes import library_of, runs_code
from node.protocol.run import Run
from node.rewards.abilities import Abilities


def line_for_friends(network: Network, run: Signed[Run], abilities: Abilities) -> str:
    settings, own = network.settings, network.address
    words = ["intellect-node", "start", "--follow", run.signer]
    if settings.bootstraps:  # The owner may be out of reach, and then its run is not on offer.
        words += ["--run", run.digest]
    for address in settings.bootstraps[:3] or [own]:
        words += ["--bootstrap", address]
    if any(each == "code" or runs_code(each) for each in run.body.graders):
        words.append("--allow-code")
    for plugin in filter(None, map(abilities.plugin, run.body.graders)):
        if plugin.source or library_of(plugin.name):
            words += ["--plugin", Path(plugin.target).name if plugin.source else plugin.name]
    return shlex.join(words)
