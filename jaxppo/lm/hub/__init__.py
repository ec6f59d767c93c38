"""A model's files: in a folder, on the Hugging Face hub, or in a run."""

from jaxppo.lm.hub import model_files, peft
from jaxppo.lm.hub.config_files import (
    check_tool_template,
    declared_end_tokens,
    load_pretrained,
    read_chat_template,
    stored_config,
)
from jaxppo.lm.hub.peft import find_adapter
from jaxppo.lm.hub.runs import TrainedRun, stored_tokenization
