"""What a node needs to be in touch with one run's owner and peers."""

from pathlib import Path

from node.net.bans import Bans
from node.net.blocklist import Blocklist
from node.net.budget import BufferBudget
from node.net.client import Client, RunClient
from node.net.heads import Heads
from node.net.peer_exchange import PeerExchange
from node.net.peers import Peers
from node.net.rpc_queue import AnswerRpc, RpcQueue
from node.net.server import LookUp, ServedRun
from node.protocol.run import RunId
from node.runtime.addresses import Scope


def head_path(folder: Path) -> Path:
    return folder / "head"


class Contact:
    """A run's head, peers and client. It needs only the run's id, and not its record.

    `folder` is the run's own in the home. `is_listed` says that the run was found in the DHT.
    """

    def __init__(
        self,
        run: RunId,
        own_key: str,
        client: Client,
        folder: Path,
        blocklist: Blocklist,
        is_listed: bool = False,
    ) -> None:
        self.run = run
        self.is_owner = own_key == run.signer
        self.heads = Heads(run, head_path(folder), is_listed)
        self.bans = Bans(self.heads)
        self.peers = Peers(
            own_key,
            run.digest,
            run.signer,
            blocklist,
            named_relays=self.heads.named_relays,
            may_reach=client.may_reach,
            is_shunned=lambda key: not self.heads.is_public and key in self.bans,
        )
        self.budget = BufferBudget()
        self.client = RunClient(client, run.digest, self.peers)
        self.exchange = PeerExchange(self.heads, self.peers, self.client)
        #: For whenever this node is a relay.
        self.rpc_queue = RpcQueue()

    def served_run(
        self,
        scope: Scope,
        look_up: LookUp,
        members_only: bool = False,
        answer: AnswerRpc | None = None,
        rpc_queue: RpcQueue | None = None,
    ) -> ServedRun:
        return ServedRun(
            run=self.run,
            heads=self.heads,
            bans=self.bans,
            peers=self.peers,
            scope=scope,
            budget=self.budget,
            look_up=look_up,
            members_only=members_only,
            answer=answer,
            rpc_queue=rpc_queue,
        )
