"""A model's config.json and generation_config.json, with what runs and adapters have changed."""

from typing import Any

from jaxppo.lm.hub import model_files, peft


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
