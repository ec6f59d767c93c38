"""Lines that any stage's plan may have."""

import itertools
import math

import jax

from jaxppo.lm.data import Examples, Tokenizer
from jaxppo.lm.hub import find_adapter, model_files
from jaxppo.lm.models import Architecture, parameter_shapes
from jaxppo.lm.stages.model_settings import ModelSettings

_SHOWN_START, _SHOWN_END = 200, 400


def model_line(config: ModelSettings, model: Architecture, source: model_files.Snapshot) -> str:
    size = sum(math.prod(x.shape) for x in jax.tree.leaves(parameter_shapes(model)))
    name = f"{config.model} at {source.commit[:10]}" if source.commit else config.model
    if source.run:
        name = f"{name} after iteration {source.run.iteration:,}"
    notes = ", its PEFT adapter merged" if find_adapter(source) else ""
    notes += f" into {source.base}" if notes and source.base else ""
    notes += ", a new score head" * model.new_head
    trained = f"LoRA of rank {config.lora.rank}" if config.lora else "all weights trained"
    return f"{name} ({model.family}, {size:,} parameters{notes}), {trained}, {model.compute_dtype}"


def excerpt(text: str) -> str:
    is_long = len(text) > _SHOWN_START + _SHOWN_END
    return " ... ".join(map(repr, [text[:_SHOWN_START], text[-_SHOWN_END:]] if is_long else [text]))


def size_line(examples: Examples) -> str:
    what = ("pair" if examples.sides == 2 else "example") + "s" * (len(examples) > 1)
    notes = {
        f"{examples.cut:,} cut short": examples.cut,
        f"{examples.split:,} chats split, as the template rewrites earlier turns": examples.split,
        **{f"left out: {n:,} {reason}": n for reason, n in examples.left_out.items()},
    }
    return "; ".join([f"{len(examples):,} {what}", *(x for x, count in notes.items() if count)])


def layout_line(examples: Examples) -> str:
    several = len(examples.layouts) > 1
    found = ", ".join(name + f" ({n:,})" * several for name, n in examples.layouts.items())
    unread = ", ".join(examples.unread_columns)
    return f"{found}; not read: {unread}" if examples.unread_columns else found


def marked_line(examples: Examples, number: int, tokenizer: Tokenizer) -> str:
    """A sequence with its trained tokens in double brackets."""
    tokens, trained = examples.sequence(number)
    text, start, end = "", 0, 0
    for marked, run in itertools.groupby(trained):
        # After the run before it, because alone a piece may lose its first space.
        first, start, end = start, end, end + len(list(run))
        before, both = (tokenizer.spell(tokens[first:x].tolist()) for x in (start, end))
        piece = both[len(before) :]
        text += f"[[{piece}]]" if marked else piece
    return f"{excerpt(text)} ({trained.sum():,} of {len(tokens):,} tokens trained on, in [[ ]])"
