"""Today's ledger, as the first release reads it."""

from node.protocol.envelope import RunKey
from tests.support.bench import OWNER, SIGNAL, Bench
from trainer.pool.ledger import Ledger


def test_the_release_reads_on_past_a_pardon(commands, released):
    bench, entries = Bench(), []
    key, worker = RunKey(OWNER, bench.run.digest), bench.join()
    ledger = Ledger(key, bench.pool, [], entries.append, lambda: bench.now)
    bench.review.ban(worker.public, "a mistake")
    ledger.seal(0, force=True)
    bench.pool.pardon(worker.public)
    ledger.seal(0, force=True)
    bench.submit(worker, 0, 0, SIGNAL)
    bench.judge()
    ledger.seal(0, force=True)
    framed = (len(each.raw).to_bytes(4) + each.raw for each in (bench.run, *entries))
    (commands.folder / "a.ledger").write_bytes(b"".join(framed))

    for reader, slashed in [(commands, None), (released, "a mistake")]:
        totals = {each["key"]: each for each in reader.json("node", "ledger", "a.ledger")}
        assert (totals[worker.public]["credit"], totals[worker.public]["slashed"]) == (6, slashed)
