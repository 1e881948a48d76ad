"""The one line that a friend needs in order to join an owner."""

from node import commands
from node.network import Network
from node.protocol.envelope import Signed
from node.protocol.run import Run
from node.protocol.tickets import MAX_BOOTSTRAPS
from node.rewards.capabilities import Capabilities
from trainer.state.tickets import Directions, Tickets


def directions_to(network: Network, run: Run, capabilities: Capabilities) -> Directions:
    options = capabilities.flags(run.graders, with_folders=False)
    bootstraps = network.settings.bootstraps[:MAX_BOOTSTRAPS] or [network.address]
    return Directions(tuple(bootstraps), tuple(options))


def public_line(network: Network, run: Signed[Run], directions: Directions) -> str:
    """The line for a public run. It holds no secret, so it may be posted anywhere."""
    words = ["--follow", run.signer]
    if network.settings.bootstraps:  # The owner may be out of reach, and its run then not on offer.
        words += ["--run", run.digest]
    for address in directions.bootstraps:
        words += ["--bootstrap", address]
    return commands.join(*words, *directions.options)


def invitation(
    network: Network, run: Signed[Run], tickets: Tickets, directions: Directions, is_public: bool
) -> tuple[str, str]:
    """The line for a friend, and the home's standing ticket. Later tickets get these directions."""
    tickets.give_directions(directions)
    ticket = tickets.ticket(tickets.standing())
    line = public_line(network, run, directions) if is_public else directions.line_with(ticket)
    return line, ticket.text()
