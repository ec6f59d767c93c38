"""A model's files, in a folder or on the Hugging Face hub."""

from jaxppo.lm.hub.peft import find_adapter, refuse_lone_adapter
from jaxppo.lm.hub.tokenizer_files import check_tool_template, load_pretrained

__all__ = [
    "check_tool_template",
    "find_adapter",
    "load_pretrained",
    "model_files",
    "peft",
    "refuse_lone_adapter",
]
