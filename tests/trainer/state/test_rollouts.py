import math
import random

import pytest

from node.proof.rollouts import Completion, Group
from node.protocol.findings import Check
from tests.support.bench import NONE, SIGNAL, Bench
from trainer.config import KeepConfig
from trainer.state.kept import Best, KeptPolicies, best_in, kept_in
from trainer.state.rollouts import RolloutStore, files_in
from trainer.state.transcripts import Transcripts


class Kept:
    def __init__(self, tiny, folder, limit=math.inf):
        self.bench = Bench(steps=100)
        self.rng = random.Random(0)
        self.worker = self.bench.join()
        self.folder = folder
        self.store = RolloutStore(folder, limit, tiny.sampling, lambda _: "laptop", lambda n: n)
        self.bench.batches.on_unused = self.store.note_unused
        self.text = Transcripts(folder, tiny.description, tiny.recipe)

    async def step(self):
        samples = [Completion(tuple(self.rng.choices(range(5), k=40)), ()) for _ in range(2)]
        groups = [Group(n, (1, 5), tuple(samples), r) for n, r in enumerate((SIGNAL, NONE, SIGNAL))]
        self.bench.hand_in(self.worker, self.bench.batches.step, groups)
        self.bench.judge(check=Check.NONE)
        await self.store.keep(
            self.bench.batches.step + 1, self.bench.steps.take_batch()[0], "trained"
        )
        self.bench.publish()

    def fates(self):
        return [(g[0]["step"], g[0]["trained"]) for g in self.text.groups(self.text.files())]


async def test_each_group_is_kept_under_its_step_and_a_rollback_untrains_it(tiny, tmp_path):
    kept = Kept(tiny, tmp_path)
    for _ in range(2):
        await kept.step()
    assert kept.fates() == [(step, each) for step in (1, 2) for each in (True, True, False)]
    first, _ = next(kept.text.groups(kept.text.files()))
    assert (first["prompt"], first["worker"], first["truncated"]) == ("1=", "laptop", True)
    assert len(first["completion"]) == first["tokens"] == 40
    kept.store.resume(1)
    assert kept.fates()[2:] == [(1, False), *[(2, False)] * 3]


async def test_past_the_limit_the_unused_go_first_and_then_the_oldest(tiny, tmp_path, caplog):
    kept = Kept(tiny, tmp_path, 20_000)
    for _ in range(12):
        await kept.step()
        assert sum(each.path.stat().st_size for each in files_in(tmp_path)) <= 20_000
    trained = [step for step, is_trained in kept.fates() if is_trained]
    assert 1 < trained[0] < trained[-1] == 12
    assert len(trained) >= len(kept.fates()) - 1
    assert caplog.text.count("keep.rollouts_gb") == 1


async def test_a_damaged_file_costs_only_its_own_groups(tiny, tmp_path, caplog):
    kept = Kept(tiny, tmp_path)
    await kept.step()
    files_in(tmp_path)[0].path.write_bytes(b"PAR1")
    assert kept.fates() == [(1, False)]
    assert "is damaged" in caplog.text


@pytest.mark.parametrize(
    ("worse", "better"),
    [
        ([-1, None, None], [-1, -2, -3]),
        ([1, None, None], [1, 1, 0]),
        ([-2, None, None], [-2, -2, -2]),
        ([-2, -3, None], [-1, -3, None]),
        ([0, 0, 1], [1, 1, None]),
    ],
)
def test_a_task_with_no_score_never_makes_a_step_the_best(worse, better):
    worse = Best.of(0, worse, 0)
    better = Best.of(0, better, 0)
    assert (better.replaces(worse), worse.replaces(better)) == (True, False)


@pytest.mark.parametrize(
    ("measured", "best"),
    [([(0.2, 0), (0.9, 0), (0.5, 0)], 1), ([(0.9, 0), (0.9, 0)], 1), ([(5, 0), (0.1, 1)], 1)],
)
async def test_the_best_outlasts_worse_ones_and_restarts(tiny, tmp_path, measured, best):
    for step, (reward, edits) in enumerate(measured):
        await KeptPolicies(tmp_path, KeepConfig(), None).measured(
            tiny.folder, Best(step, reward, edits)
        )
    assert (list(kept_in(tmp_path)), best_in(tmp_path).step) == ([best], best)
