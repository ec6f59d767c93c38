"""Reads a model's configs and tokenizer, with what runs and adapters have changed in them."""

from typing import Any

from jaxppo._utils.files import local_path
from jaxppo.lm.hub import model_files, peft

_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "vocab.txt", "tokenizer.model")
_SETTINGS_FILES = (
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
)
_TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def stored_config(source: model_files.Source) -> dict[str, Any]:
    model = model_files.snapshot(source)
    config = model_files.read_json(model_files.require_file(model.root, "config.json"))
    for layer in reversed(model.layers):
        if layer.run:
            config |= layer.run.stored.get("config_changes", {})
        elif adapter := peft.find_adapter(layer):
            config |= adapter.config_changes() if layer.base else {}
            if layer.may_untie and adapter.unties_head():
                config["tie_word_embeddings"] = False
    return config


def declared_end_tokens(source: model_files.Source) -> list[int]:
    for layer in model_files.snapshot(source).layers:
        if layer.run:
            if stops := layer.run.stored.get("stop_tokens"):
                return stops
            continue
        for name in ("generation_config.json", "config.json"):
            if path := model_files.find_file(layer, name, usual=not layer.base):
                declared = model_files.read_json(path).get("eos_token_id")
                if declared is not None:
                    return declared if isinstance(declared, list) else [declared]
    return []


def load_pretrained(source: model_files.Snapshot) -> Any:
    """Loads transformers' tokenizer, with the chat template of the last run that set one."""
    layer, template = _tokenizer_origin(source)
    pretrained = _load(layer)
    pretrained.chat_template = template or pretrained.chat_template
    return pretrained


def _tokenizer_origin(source: model_files.Snapshot) -> tuple[model_files.Snapshot, Any]:
    """Returns the topmost layer that has a tokenizer, and any template that a later run set."""
    layer, template = source, None
    while layer.base and (layer.run or not _vocabulary(layer)):
        if layer.run:
            template = template or layer.run.stored.get("chat_template")
        layer = layer.base
    return layer, template


def read_chat_template(given: str) -> str:
    """Returns a template, given its text, the file that holds it, or a model that has it."""
    if "{{" in given or "{%" in given:
        return given
    if (path := local_path(given, "chat_template")).is_file():
        return path.read_text(encoding="utf-8-sig")
    if path.suffix.lower() in (".jinja", ".j2", ".txt"):
        raise FileNotFoundError(f"chat_template is {given!r}, but there is no such file.")
    if not (other := load_pretrained(model_files.snapshot(given))).chat_template:
        raise ValueError(f"chat_template is {given!r}, but that model has no chat template.")
    return other.get_chat_template()


def _vocabulary(model: model_files.Snapshot) -> str | None:
    return next((name for name in _VOCABULARY_FILES if model_files.find_file(model, name)), None)


def _load(model: model_files.Snapshot) -> Any:
    # Without a vocabulary transformers makes an empty one, and it takes a file that the hub fails
    # to deliver for one that the model lacks. So they are fetched here.
    if (vocabulary := _vocabulary(model)) is None:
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
        if _needs_remote_code(model):
            raise ValueError(
                f"The tokenizer of '{model}' needs code that comes with the model, and jaxppo "
                "runs none. Use a copy that has a tokenizer.json, and no auto_map in its "
                "tokenizer_config.json."
            ) from None
        raise ValueError(f"The tokenizer of '{model}' cannot be read: {error!r:.500}") from error


def _needs_remote_code(model: model_files.Snapshot) -> bool:
    """Returns whether the tokenizer declares its own code, for a class that transformers lacks."""
    path = model_files.find_file(model, "tokenizer_config.json")
    config = model_files.read_json(path) if path else {}
    is_built_in = hasattr(model_files.import_transformers(), str(config.get("tokenizer_class")))
    return bool(config.get("auto_map")) and not is_built_in


def check_tool_template(model: model_files.Snapshot, pretrained: Any) -> None:
    """Raises if the hub failed to list a template for tools, which transformers then ignores."""
    if isinstance(pretrained.chat_template, dict):
        return
    layer, replacement = _tokenizer_origin(model)
    if not replacement and model_files.find_file(layer, _TOOL_TEMPLATE):
        raise ConnectionError(f"The hub did not list the templates of '{layer}'. Try again.")
