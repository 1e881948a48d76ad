"""The parts through which one node sees one run.

Only code that builds other parts handles a `Swarm`. Those get the pieces of it that they use.
"""

from functools import partial

from node.net.bans import Bans
from node.net.blocklist import Blocklist
from node.net.call_queue import Answer, CallQueue
from node.net.client import Client, RunClient
from node.net.flow.budget import Budget
from node.net.heads import Heads
from node.net.peer_exchange import PeerExchange
from node.net.peers import Peers
from node.net.server import Site
from node.net.uploads import Uploads
from node.protocol.assignments import Assignments
from node.protocol.envelope import Signed
from node.protocol.run import Run, recipe_of
from node.runtime.addresses import Scope
from node.runtime.terminal.progress import Report
from node.transfer.base.finding import BaseWish
from node.transfer.base.model import BaseModel
from node.transfer.blobs import Blobs
from node.transfer.catalog import Catalog
from node.transfer.checkpoints import Checkpoints
from node.transfer.download import Download
from node.transfer.serve import PieceServer
from node.transfer.store import Store


class Swarm:
    def __init__(
        self,
        run: Signed[Run],
        own_key: str,
        client: Client,
        uploads: Uploads,
        store: Store,
        blocklist: Blocklist,
    ) -> None:
        self.run = run
        self.is_owner = own_key == run.signer
        self.store = store
        self.catalog = catalog = Catalog(store.manifests())
        self.heads = heads = Heads(run, store.root / "head")
        self.bans = Bans(heads)
        self.peers = peers = Peers(
            own_key,
            run.digest,
            run.signer,
            blocklist,
            named_relays=heads.named_relays,
            may_reach=client.may_reach,
        )
        self.budget = Budget()
        self.client = RunClient(client, run.digest, peers)
        self.exchange = PeerExchange(heads, peers, self.client)
        self.blobs = Blobs(run, store, catalog, peers, self.client)
        self.pieces = PieceServer(heads, store, catalog, peers, uploads, self.is_owner)
        self.new_download = partial(Download, store, peers, self.client)

    def new_checkpoints(
        self, spare: int, report: Report = lambda *_: None, base: BaseWish | None = None
    ) -> Checkpoints:
        parts = (self.heads, self.store, self.catalog, self.blobs, self.new_download)
        base_model = BaseModel(base, self.run.body.recipe, self.store, report) if base else None
        return Checkpoints(*parts, spare, self.is_owner, report, base_model)

    def new_assignments(self) -> Assignments:
        return Assignments(
            self.run.digest, recipe_of(self.run), self.blobs.get, self.blobs.manifest
        )

    def site(
        self, scope: Scope, answer: Answer | None = None, call_queue: CallQueue | None = None
    ) -> Site:
        parts = (self.run, self.bans, self.peers, scope, self.budget, self.pieces.look_up)
        return Site(*parts, answer, call_queue)
