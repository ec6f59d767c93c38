"""Loading a tokenizer with transformers, with all of its files and none of its code."""

from typing import Any

from jaxppo.lm.hub import model_files

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def load_pretrained(model: model_files.Snapshot) -> Any:
    # Without a vocabulary transformers makes an empty one, and it takes a file that the hub fails
    # to deliver for one that the model lacks. So they are fetched here.
    vocabulary = next(
        (name for name in _VOCABULARY_FILES if model_files.find_file(model, name)), None
    )
    if vocabulary is None:
        raise FileNotFoundError(
            f"Found no tokenizer.json for the model '{model}'. Save its tokenizer into the "
            "same folder with tokenizer.save_pretrained."
        )
    for name in [*_SETTINGS_FILES, *["merges.txt"] * (vocabulary == "vocab.json")]:
        model_files.find_file(model, name)
    try:
        return model_files.import_transformers().AutoTokenizer.from_pretrained(
            model.name,
            revision=model.commit or "main",
            local_files_only=bool(model.unanswered),
            trust_remote_code=False,
        )
    except OSError:
        raise
    except Exception as error:  # The tokenizers library raises nothing narrower.
        if "trust_remote_code" in str(error):
            raise ValueError(
                f"The tokenizer of '{model}' needs code that comes with the model, and jaxppo "
                "runs none. Use a copy that has a tokenizer.json, and no auto_map in its "
                "tokenizer_config.json."
            ) from None
        raise ValueError(f"The tokenizer of '{model}' cannot be read: {error!r:.500}") from error


def check_tool_template(model: model_files.Snapshot, pretrained: Any) -> None:
    """transformers goes without it if the hub fails to list it."""
    if not isinstance(pretrained.chat_template, dict) and model_files.find_file(
        model, _TOOL_TEMPLATE
    ):
        raise ConnectionError(f"The hub did not list the templates of '{model}'. Try again.")
