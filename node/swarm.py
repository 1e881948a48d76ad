"""The parts through which one node sees one run.

Only code that builds other parts handles a `Swarm`. Those get the pieces of it that they use.
"""

from functools import partial

from node.net.contact import Contact
from node.net.rpc_queue import AnswerRpc, RpcQueue
from node.net.server import ServedRun
from node.net.uploads import Uploads
from node.protocol.assignments import Assignments
from node.protocol.envelope import Signed
from node.protocol.run import Run, recipe_of
from node.runtime.addresses import Scope
from node.runtime.progress import Report
from node.transfer.base_model import BaseModel
from node.transfer.blobs import Blobs
from node.transfer.catalog import Catalog
from node.transfer.checkpoints import Checkpoints
from node.transfer.download import Download
from node.transfer.local_model import BaseModelOptions
from node.transfer.serve import PieceServer
from node.transfer.store import Store


class Swarm:
    """A `Contact` with a run whose record is known, and that run's store and transfers."""

    def __init__(self, run: Signed[Run], contact: Contact, uploads: Uploads, store: Store) -> None:
        self.run = run
        self.contact = contact
        self.is_owner = contact.is_owner
        self.heads = contact.heads
        self.bans = contact.bans
        self.peers = contact.peers
        self.budget = contact.budget
        self.client = contact.client
        self.exchange = contact.exchange
        self.store = store
        self.catalog = Catalog(store.manifests())
        self.blobs = Blobs(run, store, self.catalog, self.peers, self.client)
        self.pieces = PieceServer(
            self.heads, store, self.catalog, self.peers, uploads, self.is_owner
        )
        self.new_download = partial(Download, store, self.peers, self.client)

    def new_checkpoints(
        self, spare: int, report: Report = lambda *_: None, base: BaseModelOptions | None = None
    ) -> Checkpoints:
        base_model = BaseModel(base, self.run.body.recipe, self.store, report) if base else None
        return Checkpoints(
            self.heads,
            self.store,
            self.catalog,
            self.blobs,
            self.new_download,
            spare=spare,
            is_owner=self.is_owner,
            report=report,
            base_model=base_model,
        )

    def new_assignments(self) -> Assignments:
        return Assignments(
            self.run.digest, recipe_of(self.run), self.blobs.get, self.blobs.manifest
        )

    def served_run(
        self, scope: Scope, answer: AnswerRpc | None = None, rpc_queue: RpcQueue | None = None
    ) -> ServedRun:
        members_only = self.run.body.members_only
        return self.contact.served_run(scope, self.pieces.look_up, members_only, answer, rpc_queue)
