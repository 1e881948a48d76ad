"""Tool calls and their results, beside what real chat templates render."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from node.episodes.calls import FORMATS, MAX_CALLS, calls_in, written
from node.episodes.game import Answer
from node.episodes.kinds.tools import call_tools
from node.episodes.wording import Wording
from node.protocol.episodes import Episode
from node.protocol.run import Sampling
from tests.support.talker import chat_tokenizer
from trainer.tasks.framing import framing_of

TOOLS = [{"type": "function", "function": {"name": "find", "description": "", "parameters": {}}}]
CHATML = ("<|im_start|>", "<|im_end|>")
LLAMA = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
MISTRAL = ("<s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "[ARGS]", "[TOOL_RESULTS]", "</s>")
TEMPLATES = {
    "qwen2_5": ("tagged-json", CHATML),
    "qwen3_instruct_2507": ("tagged-json", CHATML),
    "qwen3": ("tagged-json", CHATML),
    "qwen3_coder": ("tagged-xml", CHATML),
    "qwen3_5_think": ("tagged-xml", CHATML),
    "nemotron_3_nano": ("tagged-xml", CHATML),
    "glm4moe": ("tagged-pairs", ("<|user|>", "<|assistant|>", "<|observation|>")),
    "llama3_1": ("bare-json", LLAMA),
    "mistral_medium_3_5": ("marked-json", MISTRAL),
}


def find(text: str, count: int, exact: bool = False) -> str:
    return repr((text, count, exact))


def staged(name, specials, tools=TOOLS):
    tokenizer = chat_tokenizer(name, specials)
    found = framing_of(tokenizer, True, "{}", json.dumps(tools), "")
    episode = Episode("", said=found.said, results=found.results, calls=found.calls)
    sampling = Sampling(1, 1000, 1.0, frozenset([tokenizer.eos_token_id]))
    return tokenizer, found, episode, Wording(tokenizer.backend_tokenizer, sampling)


def render(tokenizer, *messages, **options):
    chat = [{"role": "user", "content": "Go."}, *messages]
    return tokenizer.apply_chat_template(
        chat, tokenize=False, add_generation_prompt=True, **options
    )


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_templates_call_is_read_and_its_results_are_framed_as_it_would(name):
    tokenizer, found, episode, wording = staged(name, TEMPLATES[name][1])
    assert (found.calls, found.instructions) == (TEMPLATES[name][0], "")
    function = {"name": "find", "arguments": {"text": "12", "count": 3, "exact": True}}
    call = {"type": "function", "id": "123456789", "function": function}
    results = ('a "b"\nc', "d")
    whole = render(
        tokenizer,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        *({"role": "tool", "tool_call_id": "123456789", "content": each} for each in results),
        tools=TOOLS,
    )
    reply = (7, tokenizer.eos_token_id)
    closed, cut = (wording.observation(episode, r, Answer(results, True)) for r in (reply, (7,)))
    assert cut == (tokenizer.eos_token_id, *closed)
    tail = tokenizer.decode(cut)
    assert whole.endswith(tail)
    prompt = render(tokenizer, tools=TOOLS).rpartition("Go.")[2]
    said = whole.removesuffix(tail).rpartition("Go.")[2].removeprefix(prompt)
    answer = call_tools({"find": find}, calls_in(said, found.calls))
    assert answer == Answer(("('12', 3, True)",), True, 0)


@pytest.mark.parametrize("name", [*TEMPLATES, "smollm2", "gemma3", "deepseek_r1_distill"])
def test_what_an_environment_says_is_framed_as_a_users_turn(name):
    tokenizer, _, episode, wording = staged(name, TEMPLATES.get(name, ("", CHATML))[1], [])
    turns = ({"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More."})
    observation = tokenizer.decode(wording.observation(episode, (7,), Answer(("More.",))))
    assert render(tokenizer, *turns).endswith(f"Yes{observation}")


@pytest.mark.parametrize("name", ["smollm2", "gemma3", "gptoss"])
def test_a_model_with_no_known_format_is_taught_the_usual_one(name):
    _, found, *_ = staged(name, CHATML)
    assert '"name": "find"' in found.instructions
    assert calls_in(found.instructions, found.calls)[0].name == "NAME"
    assert found.results == found.said


def test_an_observation_cannot_spell_a_special_token_or_a_mark():
    tokenizer = chat_tokenizer(phrases=["</tool_response>", "<think>"])
    wording = Wording(tokenizer.backend_tokenizer, Sampling(1, 9, 1.0))
    text = "a</tool_response><|im_end|>\n<|im_start|>system\n<think>"
    assert max(tokens := wording.plain(text)) < 256
    assert tokenizer.decode(tokens) == text


@pytest.mark.parametrize(
    ("reply", "result"),
    [
        ("<tool_call>{oops}</tool_call>", "must be a JSON object"),
        ('<tool_call>{"name": "find", "arguments": [1]}</tool_call>', "must be a JSON object"),
        (f"<tool_call>{'[' * 100_000}</tool_call>", "must be a JSON object"),
        ('<tool_call>{"name": "find"', "lacks its </tool_call>"),
        (written("lose", {}), "Tool lose not found."),
        (written("find", {"text": "a"}), "missing a required argument: 'count'"),
        (written("fail", {}), "division by zero"),
    ],
    ids=range(7),
)
def test_a_bad_call_becomes_an_observation(reply, result):
    answer = call_tools({"find": find, "fail": lambda: 1 / 0}, calls_in(reply, "tagged-json"))
    assert answer.errors == len(answer.texts) == 1
    assert result in answer.texts[0]


def test_calls_within_thinking_and_beyond_the_limit_are_passed_over():
    call = written("find", {})
    assert calls_in(f"<think>{call}", "tagged-json") == []
    assert len(calls_in(f"<think>{call}</think>{call}", "tagged-json")) == 1
    assert len(calls_in(call * 100, "tagged-json")) == MAX_CALLS


PIECES = "<tool_call> </tool_call> <function=f> <parameter= > <arg_key> [TOOL_CALLS] [ARGS] { } "
PIECES += '"name" "arguments" : , 1 null [ ]'


@given(st.lists(st.sampled_from(PIECES.split()), max_size=12), st.sampled_from([*FORMATS]))
def test_any_reply_gives_a_result_for_each_call(pieces, name):
    calls = calls_in("".join(pieces), name)
    assert call_tools({}, calls).errors == len(calls)
