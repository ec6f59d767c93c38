"""A model's files: in a folder, on the Hugging Face hub, or in a run."""

from jaxppo.lm.hub.peft import find_adapter
from jaxppo.lm.hub.runs import TrainedRun
from jaxppo.lm.hub.settings_files import declared_end_tokens, stored_config
from jaxppo.lm.hub.tokenizer_files import check_tool_template, load_pretrained, read_chat_template

__all__ = [
    "TrainedRun",
    "check_tool_template",
    "declared_end_tokens",
    "find_adapter",
    "load_pretrained",
    "model_files",
    "peft",
    "read_chat_template",
    "stored_config",
]
