"""What a server of the DHT does for nodes behind NAT."""

from collections.abc import Mapping

from libp2p.abc import ISecureTransport

from node.dht.client import MAX_CONNECTIONS
from node.dht.libp2p_host import Libp2pHost
from node.nat.dial_back import offer_dial_backs
from node.nat.punching import BINDING_PROTOCOL
from node.nat.reflector import AddressReflector
from node.nat.rendezvous_server import RendezvousServer


class NatServices:
    """An address reflector, dial-backs and a rendezvous server, to be handed to `open_dht`."""

    def __init__(self, max_connections: int = MAX_CONNECTIONS) -> None:
        self._reflector = AddressReflector()
        self._rendezvous = RendezvousServer(self._reflector, max_connections)

    @property
    def handshakes(self) -> Mapping[str, ISecureTransport]:
        return {BINDING_PROTOCOL: self._reflector}

    @property
    def metrics(self) -> dict[str, float]:
        return {
            "waiting_peers": len(self._rendezvous.waiters),
            "introductions": self._rendezvous.punches_arranged,
        }

    def offer(self, host: Libp2pHost) -> None:
        offer_dial_backs(host)
        self._rendezvous.offer(host)
