"""A model's files: in a folder, on the Hugging Face hub, or in a run."""

from jaxppo.lm.hub.config_files import (
    check_tool_template,
    declared_end_tokens,
    load_pretrained,
    read_chat_template,
    stored_config,
)
from jaxppo.lm.hub.peft import find_adapter
from jaxppo.lm.hub.runs import TrainedRun, stored_tokenization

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
    "stored_tokenization",
]
