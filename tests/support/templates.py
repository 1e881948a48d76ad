"""The chat templates that TRL ships, on small tokenizers that merge text as real ones do."""

import json
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from node.environments.chat_codec import ChatCodec
from node.protocol.episodes import Episode
from node.protocol.run import Sampling
from trainer.tasks.chat.format import ChatFormat
from trainer.tasks.problem import Problem
from trainer.tasks.prompts import tokenise

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
STYLES = ("bytes", "metaspace", "prepend")
# Those that the real models list in generation_config.json.
STOPS = (
    "<|call|>",
    "<|observation|>",
    "<|user|>",
    "<|tool_response>",
    "</assistant>",
    "<|im_end|>",
)
_MARK = re.compile(r"<[|\uff5c/]?[\w|\uff5c\u2581\"]+>|\[/?[A-Z_]{4,}\]")
_TEXT = "user\nassistant\n\n {'error':'Go on.\n\n'} {\"text\":\"a b\"}\n The sum is 12. More!\n"


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


@cache
def _vocabulary(style):
    """Merges reach across blanks and lines, so that a seam anywhere shows."""
    bare = Tokenizer(models.BPE(byte_fallback=style != "bytes"))
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    if style == "bytes":
        bare.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        bare.decoder = decoders.ByteLevel()
    else:
        alphabet = [chr(each) for each in range(10, 127)]
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        bare.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    if style == "metaspace":
        bare.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if style == "prepend":  # As in Llama 2, where the text after each special token gains a space.
        steps = [normalizers.Prepend("\u2581"), normalizers.Replace(" ", "\u2581")]
        bare.normalizer = normalizers.Sequence(steps)
    trainer = trainers.BpeTrainer(
        vocab_size=500, initial_alphabet=alphabet, max_token_length=4, show_progress=False
    )
    bare.train_from_iterator([_TEXT], trainer)
    written = json.loads(bare.to_str())
    vocabulary = written["model"]["vocab"]
    for byte in range(256) if style != "bytes" else ():
        vocabulary[f"<0x{byte:02X}>"] = len(vocabulary)
    return json.dumps(written)


def tokenizer_for(source, style="bytes", marks=()):
    """Every tag that the template names is a special token."""
    bare = Tokenizer.from_str(_vocabulary(style))
    roles = [f"<|{role}|>" for role in ("user", "assistant", "tool") if "'<|' +" in source]
    bare.add_special_tokens(sorted({"<s>", "</s>", *_MARK.findall(source), *roles, *marks}))
    return PreTrainedTokenizerFast(
        tokenizer_object=bare, chat_template=source, bos_token="<s>", eos_token="</s>"
    )


def chat_for(source, style="bytes", marks=()):
    tokenizer = tokenizer_for(source, style, marks)
    added = tokenizer.get_added_vocab()
    return ChatFormat(tokenizer, [added[each] for each in STOPS if each in added])


def episode_task(chat, /, tools=(), question="Go on.", **fields):
    """Its task, and the codec by which nodes run it."""
    fields = {"tools": json.dumps([*tools]), "is_spoken_to": not tools} | fields
    ((_, task),) = tokenise([Problem(question, "", "", episode=Episode(""), **fields)], chat)
    return task, ChatCodec(chat.tokenizer.backend_tokenizer, chat.applied_to(Sampling(1, 999, 1.0)))
