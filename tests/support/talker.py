"""A small chat model that is built to call tools, and environments as plug-ins."""

import json
import textwrap
from pathlib import Path

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from node.environments.tool_calls import written
from node.rewards.capabilities import capabilities_from
from tests.support.models import random_model
from tests.support.templates import template

EXAMPLES = Path(__file__).parents[2] / "examples" / "episodes"
#: Each is one token, and together they are all that the model says.
PHRASES = [
    written("increment", {"step": 2}),
    written("python", {"code": "6 * 7"}),
    written("book_look_up", {"name": "Kate"}),
    "[7]",
    "[12]",
    r"\boxed{4}",
    "<answer>1</answer>",
]


def chat_tokenizer(name="qwen2_5", specials=("<|im_start|>", "<|im_end|>"), phrases=()):
    """It has a token for each byte. The last of `specials` ends a turn."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bare = Tokenizer(models.BPE({text: n for n, text in enumerate(alphabet)}, merges=[]))
    bare.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bare.decoder = decoders.ByteLevel()
    bare.add_special_tokens([*specials])
    bare.add_tokens([AddedToken(each, normalized=False) for each in phrases])
    ends = {"eos_token": specials[-1], "bos_token": specials[0]}
    return PreTrainedTokenizerFast(tokenizer_object=bare, chat_template=template(name), **ends)


@torch.no_grad()
def build_talker(folder):
    """One large coordinate that all embeddings share acts as a bias of the head."""
    tokenizer = chat_tokenizer(phrases=PHRASES)
    end = tokenizer.eos_token_id
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 8192, "eos_token_id": end}
    model = random_model("llama", folder, initializer_range=0.02, **sizes)
    model.model.embed_tokens.weight[:, 0] = 1.0
    model.lm_head.weight[[*tokenizer.convert_tokens_to_ids(PHRASES), end], 0] = 2.0
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def allowing(folder, source, *names):
    """The capabilities of a node that has these classes and functions of this source."""
    (path := folder / "mine.py").write_text(textwrap.dedent(source))
    return capabilities_from(False, [f"{path}:{name}" for name in names])


def rows_in(folder, *rows):
    (path := folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(path)
