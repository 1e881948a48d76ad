"""Made-up templates, each with a trait that a real one has."""

from datetime import datetime

import pytest

from node.environments.env import EnvResponse
from node.errors import UserError
from node.protocol.chat import THINK, Thinking
from node.rewards.thinking import answer_in
from node.runtime import logs
from tests.support.templates import chat_for, episode_task, template, tokenizer_for
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.problem import ChatMessage, Problem
from trainer.tasks.prompts import tokenise
from trainer.tasks.split import held_out_of

MARKS = ("<|user|>", "<|assistant|>", "<|tool|>", "<|system|>")
TOOLS = [{"type": "function", "function": {"name": "find", "parameters": {}}}]
SYSTEM = (ChatMessage("system", "Be brief."),)


def turns(body="{{ m.content }}", start=""):
    return (
        f"{start}{{% for m in messages %}}<|{{{{ m.role }}}}|>{body}<|done|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}"
    )


def with_calls(call):
    calls = f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}"
    return turns("{{ m.content }}" + calls, "{{ tools | tojson if tools }}")


def prompt_of(source, question, **fields):
    chat = chat_for(source, marks=MARKS)
    ((_, task),) = tokenise([Problem(question, "", "", **fields)], chat)
    return chat.tokenizer.decode(task.prompt)


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("qwen3", "<think>\n5\n</think>\n\n6"),
        ("mistral_medium_3_5", "[THINK]5[/THINK]6"),
        ("gemma4", "<|channel>thought\n5\n<channel|>6"),
        ("gemma4_v2", "<|channel>thought\n5\n<channel|>6"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>5<|end|><|start|>assistant<|channel|>final<|message|>6",
        ),
        ("muse_glimmer", " to=self<|message|>5<|eom|><|start|>assistant to=user<|message|>6"),
        (
            "inkling",
            "<|content_thinking|>5<|end_message|><|message_model|><|content_text|>6<|end_message|>",
        ),
    ],
)
def test_a_grader_gets_what_follows_the_thinking_in_each_models_marks(name, reply):
    chat = chat_for(template(name))
    tokens = chat.tokenizer(reply, add_special_tokens=False)["input_ids"]
    assert {
        each for each in tokens if each in chat.tokenizer.added_tokens_decoder
    } <= chat.visible_tokens
    assert not {*tokens} & chat.stop_tokens
    assert answer_in(reply, chat.thinking).strip() == "6"
    assert answer_in(reply[: reply.index("5") + 1], chat.thinking) == ""


def test_marks_that_no_template_renders_come_from_the_models_parser_or_its_vocabulary():
    assert chat_for(turns(), marks=MARKS).thinking == THINK
    magistral = chat_for(turns(), marks=("[THINK]", "[/THINK]"))
    assert magistral.thinking == Thinking("[THINK]", "[/THINK]")
    tokenizer = tokenizer_for(turns(), marks=("<|muse|>", "<|mused|>"))
    fields = {"reasoning_content": {"open": "<|muse|>", "close_pattern": r"<\|mused\|>\s*"}}
    tokenizer.response_template = {
        "start_anchor": "<|assistant|>",
        "fields": fields | {"content": {}},
    }
    assert ChatFormat(tokenizer).thinking == Thinking("<|muse|>", "<|mused|>")


def test_thinking_that_has_no_marks_is_refused():
    with pytest.raises(UserError, match="no marks by which a grader could tell"):
        chat_for(turns("{{ m.reasoning_content }} {{ m.content }}"))


@pytest.mark.parametrize(
    ("source", "fields", "cause"),
    [
        (turns("{{ m.content if m.role != 'system' }}"), {"history": SYSTEM}, "role 'system'"),
        (turns("{{ m.text }}"), {}, "role 'user'"),
        ("{{ raise_exception('No.') }}", {}, r"refuses the conversation: No\."),
    ],
)
def test_a_template_that_drops_a_message_is_refused(source, fields, cause):
    with pytest.raises(UserError, match=cause):
        prompt_of(source, "q", **fields)


def test_a_template_may_read_the_question_itself():
    source = turns("{{ m.content | tojson }}{{ '!' if '/think' in m.content }}")
    assert prompt_of(source, 'a "b" /think') == '<|user|>"a \\"b\\" /think"!<|done|><|assistant|>'


MOVING = turns("{{ messages[0].content if loop.last and not loop.first }}{{ m.content }}")
COUNTING = turns("{{ loop.index }}. {{ m.content }}")


@pytest.mark.parametrize(
    ("source", "tools", "cause"),
    [
        (MOVING, (), "changes earlier messages"),
        (COUNTING, (), "a later turn would have the tokens"),
        (with_calls("{{ c | tojson }}"), TOOLS, "gives each call an id"),
        (with_calls("{{ c.function.arguments }} to {{ c.function.name }}"), TOOLS, "in an order"),
        (with_calls("<c>{{ c.function | tojson }}</c>" + "." * 300), TOOLS, "too long for a run"),
    ],
    ids=["moving", "counting", "ids", "backwards", "long"],
)
def test_turns_that_an_episode_cannot_follow_are_refused_only_if_the_run_has_them(
    source, tools, cause
):
    chat = chat_for(source, marks=MARKS)
    with pytest.raises(UserError, match=cause):
        episode_task(chat, tools, history=SYSTEM)
    assert episode_task(chat, history=SYSTEM, is_spoken_to=False)[0].prompt


@pytest.mark.parametrize(
    ("call", "reply"),
    [
        (
            "<<call {{ c.function.name }}>>{% for k, v in c.function.arguments.items() %}"
            "\n@{{ k }} := {{ v }};;{% endfor %}<</call>>",
            "<<call find>>@a := [1];;<</call>>",
        ),
        (
            "{{ '[CALLS][' if loop.first else ', ' }}"
            "{{ c.function | tojson }}{{ ']' if loop.last }}",
            '[CALLS][{"arguments": {"a": [1]}, "name": "find"}]',
        ),
        (
            "[RUN]{{ c.function.name }} with {{ c.function.arguments | tojson }}[/RUN]",
            '[RUN] find with {"a":[1]}\n[/RUN]',
        ),
    ],
    ids=["pairs", "a list", "json"],
)
def test_a_format_that_no_known_model_has_is_learnt_from_its_template(call, reply):
    chat = chat_for(with_calls(call), marks=MARKS)
    task, chat_codec = episode_task(chat, TOOLS)
    tokens = tuple(chat.tokenizer(f"So. {reply}<|done|>")["input_ids"])
    found = chat_codec.reply(task.episode, task.prompt, tokens)
    assert (found.content, [each[:2] for each in found.calls]) == ("So.", [("find", {"a": [1]})])


def test_any_stop_token_closes_a_turn_once():
    chat = chat_for(turns(), marks=MARKS)
    task, chat_codec = episode_task(chat)
    done, eos, word = chat.tokenizer.convert_tokens_to_ids(["<|done|>", "</s>", "a"])
    reply, answer = chat_codec.reply(task.episode, (), (word,)), EnvResponse(("More!",))
    texts = [
        chat_codec.spelled(chat_codec.observation(task.episode, t, reply, answer))
        for t in (done, eos, word)
    ]
    closed = "<|user|>More!<|done|><|assistant|>"
    assert texts == [closed, closed, f"<|done|>{closed}"]


CHATML = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("source", "given", "expected"),
    [
        (turns(start="<s>"), "<|user|>q<|done|><|assistant|>", "<s><|user|>q<|done|><|assistant|>"),
        (template("qwen2_5"), CHATML.strip(), CHATML),
        (template("qwen3_5_think"), f"{CHATML}<think>", f"{CHATML}<think>\n"),
        (template("qwen2_5"), f"{CHATML}Let me see.", f"{CHATML}Let me see."),
    ],
    ids=["no BOS", "stripped", "thinking", "begun"],
)
def test_a_prompt_that_has_been_through_the_template_does_not_go_through_it_again(
    source, given, expected
):
    assert prompt_of(source, given) == expected
    with pytest.raises(UserError, match="through the chat template already"):
        prompt_of(source, given, history=SYSTEM)


def test_a_prompt_in_another_models_template_is_named(caplog, monkeypatch):
    monkeypatch.setattr(logs, "_warned", set())
    prompt_of(turns(), "<b>Is this bold, assistant?</b>")
    assert not caplog.text
    prompt_of(turns(), CHATML)
    assert "another model's chat template" in caplog.text


@pytest.mark.parametrize("given", ["<s>q", "q"])
def test_plain_text_has_one_bos(given):
    tokenizer = tokenizer_for(turns(), marks=MARKS)
    tokenizer.add_bos_token = True
    chat = ChatFormat(tokenizer)
    task, chat_codec = episode_task(chat, question=given, chat=False)
    assert (chat_codec.spelled(task.prompt), chat_codec.spelled(chat_codec.prompt(task, "?"))) == (
        "<s>q",
        "<s>q?",
    )


def test_a_date_is_the_one_that_is_given_and_has_no_bearing_on_what_is_held_out():
    tokenizer = tokenizer_for(template("llama3_2"))
    problems, held_out = [Problem(f"Task {n}", "", "") for n in range(50)], []
    for day in (1, 2):
        chat = ChatFormat(tokenizer, now=datetime(2020, 3, day))
        tasks = [*tokenise(problems, chat)]
        assert f"0{day} Mar 2020" in tokenizer.decode(tasks[0][1].prompt)
        held_out.append(held_out_of(tasks, 5, 0, chat.template.is_dated))
    assert held_out[0] == held_out[1]


def test_a_short_built_in_prompt_is_only_shortened_in_the_templates_own_form():
    assert prompt_of(template("smollm2"), "q", is_terse=True) == CHATML
    assert prompt_of(template("phi4"), "q", is_terse=True).endswith("assistant<|im_sep|>")
