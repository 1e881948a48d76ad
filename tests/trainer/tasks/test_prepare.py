import pytest
from msgspec.structs import replace

from node.errors import UserError
from node.proof.rollouts import Completion, Group
from node.protocol.assignments import Assignments
from node.protocol.fields import decode
from node.protocol.pool import Invite
from node.protocol.run import Recipe, Target
from node.protocol.tasks import Index, Page
from node.rewards.capabilities import Capabilities
from tests.support.tiny import tiny_config
from trainer.config import LengthConfig, PoolConfig, SamplingConfig, SourceConfig, TasksConfig
from trainer.learner.length import with_length_penalty
from trainer.model.starting_model import StartingModel
from trainer.tasks import built_in
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.prepare import prepare_tasks
from trainer.tasks.problem import ChatMessage, Problem, ProblemSet
from trainer.tasks.prompts import tokenise

TINY = built_in.tiny().problems
BY_WORKER = TasksConfig(source="tiny", held_out=0, graded_by="worker")


@pytest.fixture
def pages(tmp_path):
    return tmp_path / "pages"


@pytest.fixture
def prepare(pages):
    def run(*sets, **changes):
        config = replace(tiny_config(), **changes)
        problems = [ProblemSet(iter(each), 4) for each in sets]
        model = StartingModel("tiny")
        return prepare_tasks(config, problems, model.chat(), model.context, Capabilities(), pages)

    return run


def test_lookup_asks_for_the_age_that_it_states():
    for problem in built_in.lookup(0).problems:
        name = problem.question.rpartition(" ")[2].rstrip("?")
        assert f"{name} is {problem.answer}" in problem.question


def test_held_out_prompts_are_never_trained_on_and_long_ones_are_counted(prepare, pages):
    tasks = prepare([*TINY * 2, Problem("1" * 9000, "1", "number", chat=False)])
    index = decode((pages / tasks.sources[0].index.digest).read_bytes(), Index)
    read = [decode((pages / blob.digest).read_bytes(), Page) for _, blob in index.pages]
    training = [task for page in read for task in page.tasks]
    assert (len(tasks.held_out), len(training), tasks.too_long) == (100, 1050, 1)
    assert not {task for _, task in tasks.held_out} & set(training)
    assert "left out 1 tasks" in tasks.summary()[1]


def test_at_most_a_fifth_is_held_out(prepare):
    assert len(prepare(TINY[:12]).held_out) == 2


@pytest.mark.parametrize(("weights", "ratio"), [((None, None), 10), ((1, 4), 0.25)])
def test_sources_mix_by_weight_or_else_by_size(prepare, weights, ratio):
    mix = tuple(SourceConfig(source="tiny", weight=weight) for weight in weights)
    first, second = prepare(
        TINY[:100], TINY[100:110], tasks=TasksConfig(mix=mix, held_out=0)
    ).sources
    assert first.weight / second.weight == pytest.approx(ratio)


def test_a_gold_answer_that_cannot_be_earned_is_reported(prepare):
    problems = [Problem("1", gold, "number", place=f"row {gold}") for gold in ("1", "2", "one")]
    assert prepare(problems).gold_report == [
        "2 of 3 sampled tasks pass the check of golds",
        "row one: nothing earns the gold 'one'",
    ]


CODE = [Problem(problem.question, "{}", "code", gold="pass") for problem in TINY[:20]]


@pytest.mark.parametrize(
    ("own_validator", "held_out", "advice"),
    [
        (True, 0, "pool.own_validator = false"),
        (False, 2, "tasks.held_out = 0"),
        (True, 2, "pool.own_validator = false and tasks.held_out = 0"),
    ],
)
def test_a_trainer_that_would_run_code_needs_the_owners_consent(
    prepare, own_validator, held_out, advice
):
    pool, tasks = (
        PoolConfig(own_validator=own_validator),
        TasksConfig(source="tiny", held_out=held_out),
    )
    with pytest.raises(UserError, match=f"pass --allow-code, or .* machines with {advice}$"):
        prepare(CODE, pool=pool, tasks=tasks)


def test_a_trainer_that_leaves_code_to_others_runs_none(prepare):
    problems = [*CODE, Problem("1", "1", "number", gold="1")]
    pool, tasks = PoolConfig(own_validator=False), BY_WORKER
    prepared = prepare(problems, pool=pool, tasks=tasks)
    assert {each.reward: each.count for each in prepared.sources} == {"code": 20, "number": 1}
    assert prepared.gold_report == [
        "1 of 1 sampled tasks pass the check of golds",
        "20 code tasks are not checked without --allow-code",
    ]


async def test_the_seed_draws_a_target_whose_sentence_follows_the_question(prepare, tiny, pages):
    length = LengthConfig(targets=(2, 4), sentence="={target}")
    tasks = prepare([Problem("11", "1", "number", opening="33")], length=length)
    recipe = Recipe(tiny.recipe.model, "fp32", tasks.sampling, tasks.sources, 9, tasks.targets)

    async def fetch(digest, _):
        return (pages / digest).read_bytes()

    invite = Invite("0" * 64, "0" * 64, ("owner",), False)
    work = await Assignments("0" * 64, recipe, fetch).of(invite, 0, range(40))
    assert {each.task.prompt[:4] for each in work} == {(1, 1, 5, 2), (1, 1, 5, 4)}
    assert {(each.task.prompt[-2:], len(each.task.prompt)) for each in work} == {
        ((3, 3), tasks.longest_prompt)
    }
    with pytest.raises(UserError, match=r"length.targets must be within sampling.max_tokens"):
        prepare(TINY, length=length, sampling=SamplingConfig(max_tokens=3))


def test_the_length_penalty_is_alpha_times_the_miss():
    group = Group(0, (1,), (Completion((1,) * 1500, ()), Completion((1,) * 900, ())), (1.0, 0.0))
    totals = with_length_penalty(group, Target(1000, ()), LengthConfig().alpha).rewards
    assert totals == pytest.approx((0.85, -0.03))


def test_prompts_are_what_the_chat_template_gives():
    tokenizer = StartingModel("tiny").tokenizer
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role | length - 4 }}{{ m.content }}{% endfor %}="
    )
    ((_, task),) = tokenise(
        [Problem("11", "", "math", history=(ChatMessage("system", "33"),))], ChatFormat(tokenizer)
    )
    assert tokenizer.decode(task.prompt) == "233011="


def test_pages_keep_every_task_in_order(prepare, pages):
    problems = [Problem("1" * 1000, str(number), "number", chat=False) for number in range(300)]
    (source,) = prepare(problems, tasks=BY_WORKER).sources
    index = decode((pages / source.index.digest).read_bytes(), Index)
    assert len(index.pages) == 4
    for first, blob in index.pages:
        tasks = decode((pages / blob.digest).read_bytes(), Page).tasks
        assert [int(task.answer) for task in tasks] == [*range(first, first + len(tasks))]
