"""What the model gets, against what transformers' own chat template gives."""

import json

import pytest
from transformers import AutoTokenizer

from node.rewards.capabilities import Capabilities
from node.runtime import logs
from tests.support.folders import CASES
from trainer.config_loading import config_from
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.prompts import tokenise
from trainer.tasks.sources import load_problems

TEMPLATE = (
    "{% if tools %}[{{ tools | tojson }}]{% endif %}{% for m in messages %}<{{ m.role }}>"
    "{{ m.content }}{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
TOOLS = [{"type": "function", "function": {"name": "add"}}]
USER, SYSTEM = {"role": "user", "content": "q"}, {"role": "system", "content": "s"}
CALLED = [
    USER,
    {"role": "assistant", "content": "", "tool_calls": TOOLS},
    {"role": "tool", "content": "5"},
]


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(CASES / "turn-end", chat_template=TEMPLATE)


@pytest.fixture
def task_of(tmp_path, tokenizer):
    def make(row, **keys):
        (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "q", "answer": 1} | row))
        tasks = {"mix": [{"source": "a.jsonl"}], **keys}
        config = config_from({"model": "m", "steps": 1, "tasks": tasks}, tmp_path / "run.toml")
        problems = load_problems(config.tasks.sources[0], 0, Capabilities()).problems
        ((_, task),) = tokenise(problems, ChatFormat(tokenizer))
        return task

    return make


@pytest.mark.parametrize(
    ("row", "keys", "messages", "options"),
    [
        ({}, {"system": "s"}, [SYSTEM, USER], {}),
        ({"system": "s"}, {"system": "other"}, [SYSTEM, USER], {}),
        ({}, {"template": {"enable_thinking": True}}, [USER], {"enable_thinking": True}),
        (
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"template": {"enable_thinking": True}},
            [USER],
            {},
        ),
        ({}, {"tools": TOOLS}, [USER], {"tools": TOOLS}),
        ({"prompt": CALLED, "tools": json.dumps(TOOLS)}, {}, CALLED, {"tools": TOOLS}),
    ],
)
def test_the_template_gets_all_that_was_given(task_of, tokenizer, row, keys, messages, options):
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)
    assert list(task_of(row, **keys).prompt) == expected["input_ids"]


def test_a_reply_may_be_begun_by_the_row_or_by_the_config(task_of, tokenizer):
    begun = task_of({"prompt": [USER, {"role": "assistant", "content": "So "}]})
    assert (tokenizer.decode(begun.prompt), begun.opening) == ("<user>q<assistant>So ", "So ")
    assert task_of({}, opening="So ") == begun
    assert task_of({}, opening="So", template={"enable_thinking": True}).opening == "<think>So"


def test_plain_text_is_given_as_it_is(task_of, tokenizer):
    task = task_of({"prompt": "Q: 1?\nA: "}, chat=False)
    assert list(task.prompt) == tokenizer("Q: 1?\nA: ")["input_ids"]


def test_an_option_that_the_template_lacks_is_named(task_of, caplog, monkeypatch):
    monkeypatch.setattr(logs, "_warned", set())
    task_of({}, template={"enable_thinkng": False})
    assert "without 'enable_thinkng'" in caplog.text
