"""Every chat template that TRL ships, beside transformers' rendering and TRL's own parsers."""

import json
from collections import Counter
from contextlib import suppress
from functools import cache

import pytest
from jinja2 import TemplateError
from trl.chat_template_utils import add_response_schema, parse_response, supports_tool_calling

from node.environments.env import EnvResponse
from node.environments.replies import read_reply
from node.environments.tool_calls import USUAL_FORMAT, written
from node.errors import UserError
from tests.support.templates import NAMES, STYLES, chat_for, episode_task, template
from trainer.tasks.problem import Problem
from trainer.tasks.prompts import tokenise

PROPERTIES = {"text": {"type": "string"}, "count": {"type": "integer"}}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": [*PROPERTIES]}
TOOLS = [
    {"type": "function", "function": {"name": "find", "description": "", "parameters": PARAMETERS}}
]
ARGUMENTS = {"count": 3, "text": "12"}
RESULT = "{'error': 'Go on.'}\n"
ASKED = [{"role": "user", "content": "Go on."}]
# The first round of results opens with a token that later rounds lack.
REFUSED = ("deepseekv3", "deepseekv3_training")
FAMILIES = ("qwen3", "qwen3_5_think", "llama3_1", "mistral_medium_3_5", "glm4moe", "lfm2_2_5")


def rendered(chat, messages, **options):
    """By transformers alone, with the messages in whichever shape the template takes."""

    def reshaped(message, in_parts, as_json):
        content = [{"type": "text", "text": message["content"]}] if in_parts else message["content"]
        calls = json.loads(json.dumps(message.get("tool_calls", [])))
        for function in (call["function"] for call in calls if as_json):
            function["arguments"] = json.dumps(function["arguments"])
        return message | {"content": content} | ({"tool_calls": calls} if calls else {})

    for shape in ((False, False), (False, True), (True, False)):
        with suppress(TemplateError, TypeError):
            conversation = [reshaped(each, *shape) for each in messages]
            text = chat.tokenizer.apply_chat_template(
                conversation, tokenize=False, add_generation_prompt=True, **options
            )
            if "Go on." in text:
                return text
    raise AssertionError("the template takes no shape of these messages")


def tokens(chat, text):
    return tuple(chat.tokenizer(text, add_special_tokens=False)["input_ids"])


def calling(arguments, **more):
    call = {"type": "function", "function": {"name": "find", "arguments": arguments}}
    result = {"role": "tool", "name": "find", "content": RESULT}
    return [{"role": "assistant", "content": "", "tool_calls": [call], **more}, result]


def models_turn(chat, prompt, whole, last_words):
    """Its tokens in the whole conversation, from the prompt's end up to its stop token."""
    found = chat.tokenizer(whole, add_special_tokens=False, return_offsets_mapping=True)
    ids, starts = found["input_ids"], [start for start, _ in found["offset_mapping"]]
    after = whole.rindex(last_words) + len(last_words)
    stop = next(
        n for n, start in enumerate(starts) if start >= after and ids[n] in chat.stop_tokens
    )
    first = next(
        (n for n, pair in enumerate(zip(prompt, ids, strict=False)) if len({*pair}) > 1),
        len(prompt),
    )
    return tuple(ids[first : stop + 1]), tuple(ids[stop + 1 :])


@cache
def outcome(name, style="bytes"):
    chat = chat_for(template(name), style)
    ((_, single),) = tokenise([Problem("Go on.", "", "")], chat)
    assert single.prompt == tokens(chat, rendered(chat, ASKED))
    try:
        task, chat_codec = episode_task(chat, TOOLS)
    except UserError as error:
        return f"refused: {error}"
    episode, is_taught = task.episode, task.episode.tool_turn == task.episode.user_turn
    options, asked = {"tools": TOOLS}, ASKED
    if "You can use these tools:" in episode.first_turn.before:
        question = episode.first_turn.before[episode.first_turn.before.index("You can use") :]
        options, asked = {}, [{"role": "user", "content": question}]
    if is_taught:
        assert episode.call_format == USUAL_FORMAT
        call = {"role": "assistant", "content": written("find", ARGUMENTS)}
        turns = [call, {"role": "user", "content": RESULT}]
    else:
        turns = calling(ARGUMENTS)
    prompt, whole = (rendered(chat, each, **options) for each in (asked, [*asked, *turns]))
    assert task.prompt == tokens(chat, prompt)
    said, rest = models_turn(chat, task.prompt, whole, "12")
    reply = read_reply(chat_codec.spelled(said[:-1]), episode, chat.thinking)
    assert [(each.name, each.arguments) for each in reply.calls] == [("find", ARGUMENTS)]
    assert chat_codec.observation(episode, said[-1], reply, EnvResponse((RESULT,), True)) == rest
    ours, theirs = (*task.prompt, *said, *rest), tokens(chat, whole)
    assert unthinking(chat, ours) == unthinking(chat, theirs)
    return ("taught" if is_taught else "own") + (
        "" if ours == theirs else ", but for thinking marks"
    )


def unthinking(chat, ids):
    """A prompt may open the thinking, and the template drop that from the turn afterwards."""
    text = chat.tokenizer.decode(ids)
    for mark in (chat.thinking.opener, chat.thinking.closer, "thought", "\n"):
        text = text.replace(mark, "")
    return text


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_and_an_episode_with_a_call_have_the_templates_own_tokens(name):
    found = outcome(name)
    assert found.startswith("refused") == (name in REFUSED), found
    if name in REFUSED:
        assert "a tool's result would have the tokens" in found
    if found == "taught":
        tokenizer = chat_for(template(name)).tokenizer
        assert not supports_tool_calling(tokenizer)


@pytest.mark.slow
def test_the_counts_are_those_of_the_manual():
    assert Counter(outcome(name).partition(":")[0] for name in NAMES) == {
        "own": 111,
        "own, but for thinking marks": 28,
        "taught": 53,
        "taught, but for thinking marks": 8,
        "refused": 2,
    }


@pytest.mark.parametrize("style", STYLES[1:])
@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_medium_3_5", "phi3"])
def test_a_tokenizer_that_puts_a_space_first_adds_none_at_a_seam(name, style):
    chat = chat_for(template(name), style)
    task, chat_codec = episode_task(chat, question="The sum ")
    asked = [{"role": "user", "content": "The sum is 12. Go on."}]
    prompt = chat_codec.prompt(task, "is 12. Go on.")
    assert prompt == tokens(chat, rendered(chat, asked))
    turns = [{"role": "assistant", "content": "Yes"}, {"role": "user", "content": "\nMore!\n"}]
    said, rest = models_turn(chat, prompt, rendered(chat, [*asked, *turns]), "Yes")
    reply = chat_codec.reply(task.episode, prompt, said)
    assert (
        chat_codec.observation(task.episode, said[-1], reply, EnvResponse(("\nMore!\n",))) == rest
    )


def replied(name, arguments):
    """The tokens of a turn with thinking and a call, and our message for them."""
    chat = chat_for(template(name))
    task, chat_codec = episode_task(chat, TOOLS)
    turns = calling(arguments | {"last": "the end"}, reasoning_content="Hm.")
    whole = rendered(chat, [*ASKED, *turns], tools=TOOLS)
    said, _ = models_turn(chat, task.prompt, whole, "the end")
    return chat, task, said, chat_codec.reply(task.episode, task.prompt, said).as_message()


@pytest.mark.parametrize(
    "name",
    [
        *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "nemotron_3_nano", "glm4moe", "glm5"),
        *(
            "llama3_1",
            "gptoss",
            "gemma4",
            "lfm2_2_5",
            "laguna_v4",
            "deepseekv3_v2",
            "deepseekv3_v5",
        ),
    ],
)
def test_a_reply_is_the_message_that_trls_parser_makes_of_it(name):
    chat, task, said, ours = replied(name, ARGUMENTS)
    theirs = parse_response(add_response_schema(chat.tokenizer), [*said], [*task.prompt], TOOLS)
    if "thinking" in theirs:
        theirs["reasoning_content"] = theirs.pop("thinking")
    assert ours == theirs | {"content": theirs["content"].strip()}
    assert ours["tool_calls"]


@pytest.mark.parametrize(
    "name", [*FAMILIES, "gptoss", "gemma4", "olmo3_instruct", "deepseekv4_1_flash"]
)
def test_any_mark_and_any_indentation_may_stand_within_an_argument(name):
    chat = chat_for(template(name))
    form, marks = episode_task(chat, TOOLS)[0].episode.call_format, chat.thinking
    tags = [form.opener, form.closer[-12:], marks.closer, marks.opener, "</tool_call>"]
    text = "    if a:\n        " + " or ".join(each.strip() for each in tags) + " b\n"
    *_, message = replied(name, {"count": 1, "text": text})
    (call,) = message["tool_calls"]
    assert (message["content"], call["function"]["arguments"]["text"]) == ("", text)
