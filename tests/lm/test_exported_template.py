"""An export writes a chat as its run did."""

from stage_runs import tiny_stage, user

import jaxppo
from jaxppo import lm
from jaxppo.lm.hub.model_files import import_transformers

TEMPLATE = (
    "\n{{ 'quick ' if enable_thinking is false }}{{ note.text }} "
    "{{ documents[0].text if documents }}"
    "{% for message in messages %} {{ message.content }}{% endfor %}"
)


def test_an_exports_template_defaults_to_the_runs_arguments(model):
    note = "%}{{ 1 }}'\"\\n\n\u00e9\U0001f600"
    arguments = {"enable_thinking": False, "note": {"text": note}, "documents": [{"text": "doc"}]}
    fields = {"chat_template": TEMPLATE, "chat_template_kwargs": arguments, "lora": lm.LoRA(2)}
    agent = jaxppo.train(tiny_stage("sft", model, passes=0.1, **fields)).agent
    for folder in (agent.save_pretrained("merged"), agent.save_adapter("adapter")):
        write = import_transformers().AutoTokenizer.from_pretrained(folder).apply_chat_template
        assert write([user("hi")], tokenize=False) == f"\nquick {note} doc hi"
        assert write([user("hi")], tokenize=False, enable_thinking=True) == f"\n{note} doc hi"
