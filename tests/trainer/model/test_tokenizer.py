import shutil

import pytest
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from node.errors import UserError
from tests.support.folders import CASES, edit_json
from trainer.model.starting_model import StartingModel
from trainer.tasks.problem import Problem
from trainer.tasks.prompts import tokenise

TEXT = "What is 12 + 30?\n  Say so."


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(CASES / "turn-end", tmp_path / "model")


@pytest.mark.parametrize("kind", ["LlamaTokenizerFast", "Qwen2Tokenizer", "TheFoldersOwnTokenizer"])
def test_tokenizer_json_holds_whatever_class_the_config_names(folder, tmp_path, kind):
    """The first is R1-Distill-Llama's: a byte-level vocabulary under the class of a Llama 2."""
    edit_json(folder / "tokenizer_config.json", tokenizer_class=kind)
    edit_json(folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    written = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(TEXT).ids
    starting = StartingModel(str(folder))
    ((_, task),) = tokenise([Problem(TEXT, "", "number", chat=False)], starting.chat())
    assert list(task.prompt) == written

    starting.describe(policy := tmp_path / "policy")
    assert Tokenizer.from_file(str(policy / "tokenizer.json")).decode(written) == TEXT.lower()
    assert AutoTokenizer.from_pretrained(policy)(TEXT)["input_ids"] == written


def test_an_end_token_that_only_the_class_names_is_kept(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert StartingModel(str(folder)).tokenizer.eos_token_id == 260


def turns(body):
    return "{% for m in messages %}" + body + "{% endfor %}"


@pytest.mark.parametrize(
    ("template", "end"),
    [
        (turns("{{ m.content }}<|im_end|>\n"), 259),
        (turns("{{ m.content }} <|im_end|>\n") + "</s>", 259),
        (turns("<|im_start|>{{ m.content }}"), 258),
        (turns("{{ m.content }}{{ '<|im_end|>' if loop.last else '<s>' }}"), 259),
        (turns("{{ m.content }}{{ '<|im_end|>' if m.role == 'assistant' else '<s>' }}"), 259),
        (turns("{{ m.content }}\n### Next: <s>"), None),
        ("<s>{{ messages[0].content }}<|im_start|>", None),
        ("{{ raise_exception('one turn only') }}", None),
    ],
    ids=[
        "closed",
        "then the text ends",
        "ended by the next turn",
        "the last one differs",
        "the user's differs",
        "in words",
        "no reply",
        "refused",
    ],
)
def test_the_token_that_ends_the_templates_turn_stops_a_completion(folder, template, end):
    (folder / "chat_template.jinja").write_text(template)
    assert StartingModel(str(folder)).chat().stop_tokens == {257, end} - {None}


def test_an_editors_mark_in_the_template_stays_out_of_the_prompt(folder):
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}", "utf-8-sig")
    chat = StartingModel(str(folder)).chat()
    ((_, task),) = tokenise([Problem("3", "", "number")], chat)
    assert chat.tokenizer.decode(task.prompt) == "3"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.json", b'{"model": ', r"tokenizer\.json: Expecting value"),
        ("tokenizer.json", b"{}", "cannot read the tokenizer in"),
        ("tokenizer_config.json", b'{"model_max_length": "8"}', "model_max_length .* a number"),
        ("tokenizer_config.json", b'{"model_input_names": 8}', "cannot read the tokenizer in"),
        ("tokenizer_config.json", b"\xef\xbb\xbf{}", r"tokenizer_config\.json: save it as UTF-8"),
        ("chat_template.jinja", b"caf\xe9", r"chat_template\.jinja: UnicodeDecodeError"),
        ("generation_config.json", b'{"eos_token_id": "</s>"}', "must be token ids, not '</s>'"),
        ("generation_config.json", b"[]", r"generation_config\.json: it does not hold"),
    ],
)
def test_a_file_that_cannot_be_read_is_named(folder, name, content, cause):
    (folder / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        assert not StartingModel(str(folder)).chat().stop_tokens
