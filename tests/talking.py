"""A tiny model that stumbles into tool calls, and an env for it. Some of its tokens are calls."""

import json
import random
import string

from tiny_models import STOP, write_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxppo import lm
from jaxppo.lm.hub import model_files

TEMPLATE = (
    "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{% for call in m.tool_calls or [] %}"
    "<c>{{ call.function | tojson }}</c>{% endfor %}" + STOP + "{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)


def call(name, **arguments):
    return f"<c>{json.dumps({'name': name, 'arguments': arguments})}</c>"


CALLS = [
    *(call("divide", a=a, b=b) for a in (6, 12, 18) for b in (0, 2, 3)),
    *(call("divide", a="6", b=2), call("exec", code="1"), "<c>{oops"),
]
# Words that are one token each, which a second tokenising would make of their letters.
MERGES = [("x", "y"), ("y", "x"), ("x", "x"), ("y", "y")]
STOPS = tuple("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ")


def tokenizer():
    letters = [*string.printable[:94], "Ġ", *map("".join, MERGES)]
    vocab = {token: index for index, token in enumerate([STOP, *letters])}
    inner = Tokenizer(models.BPE(vocab, MERGES))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_tokens(CALLS)
    return model_files.import_transformers().PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=STOP, pad_token=STOP, chat_template=TEMPLATE
    )


def write_talker(folder, family="llama", positions=256):
    words = tokenizer()
    sizes = {"vocab_size": len(words), "max_position_embeddings": positions}
    words.save_pretrained(write_model(folder, family, scale=0.15, **sizes))
    return folder


def divide(a: int, b: int) -> int:
    """Divides.

    Args:
        a: The dividend.
        b: The divisor.
    """
    return a // b


class Quiz:
    """Pays a tenth for each character of a reply, for one to three turns."""

    def reset(self, seed):
        self.left = random.Random(seed).randint(1, 3)
        return f"go {seed % 100}"

    def step(self, reply):
        self.left -= 1
        return "more" + "!" * 9 * self.left, len(reply) / 10, self.left == 0


def length(completions):
    return [len(text) / 10 for text in completions]


def talking_config(model, **fields):
    defaults = {
        "env": Quiz,
        "iterations": 2,
        "batch_size": 8,
        "group_size": 4,
        "max_new_tokens": 96,
        "stop_tokens": STOPS,
        "learning_rate": 1e-2,
        "target_kl": None,
        "devices": 1,
        "quiet": True,
    }
    return lm.RLHFConfig(model=model, **defaults | fields)
