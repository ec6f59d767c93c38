"""Rows of data, and a way to see which of their tokens are trained on."""

from stage_runs import assistant, user
from tiny_models import STOP

from jaxppo.lm.data import LossMasker, Tokenizer, for_language_model, load_examples

CALLS = (
    "{% for call in message.tool_calls or [] %}call {{ call.function.name }}"
    "{% for key, value in call.function.arguments.items() %} {{ key }}:{{ value }}{% endfor %}"
    "{% endfor %}"
)
TEMPLATE = (
    "{% for tool in tools or [] %}has {{ tool.name }}.{% endfor %}{% for message in messages %}"
    "{{ message.role[0] }}:{{ message.content }}" + CALLS + STOP + " {% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
TURNS = [("human", "hi"), ("gpt", "yes"), ("human", "why?"), ("gpt", "so")]
OPENAI = [(user if who == "human" else assistant)(text) for who, text in TURNS]
SHAREGPT = [{"from": who, "value": text} for who, text in TURNS]
HH = "\n\nHuman: hi\n\nAssistant: yes\n\nHuman: why?\n\nAssistant: "
BOTH_ANSWERS, LAST_ANSWER = "u:hi$ a:[yes$] u:why?$ a:[so$]", "u:hi$ a:yes$ u:why?$ a:[so$]"
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"x": "b"}'}}


def load(model, data, template=TEMPLATE, max_length=100, pairs=False, columns=None):
    tokenizer = Tokenizer(model, chat_template=template)
    encode = for_language_model(LossMasker(tokenizer, max_length), tokenizer)
    examples = load_examples(data, "data", encode, pairs=pairs, columns=columns or {})
    texts = []
    for tokens, trained in map(examples.sequence, range(len(examples) * examples.sides)):
        pieces = [tokenizer.spell([x]) for x in tokens]
        marked = "".join(f"[{x}]" if mark else x for x, mark in zip(pieces, trained, strict=True))
        texts.append(marked.replace("][", "").replace(STOP, "$"))
    return examples, texts
