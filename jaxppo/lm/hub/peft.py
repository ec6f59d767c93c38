"""A PEFT adapter, alone or beside a model's weights. transformers applies it, and so do we."""

import dataclasses
import json
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from jaxppo.lm.hub import model_files

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
CONFIG_CHANGES = "config_changes"
"""In the metadata of weights that jaxppo exported: what training changed in the base's config."""
TOKEN_ROWS = "token_adapter.trainable_tokens_delta"
"""After a table's name: its rows for `trainable_token_indices`. They replace the base's."""
LM_HEADS = ("lm_head", "embed_out")
"""transformers' name for a language head, and its earlier one in GPT-NeoX."""
_EMBEDDINGS = ("embed_tokens", "embed_in", "wte", "word_embeddings")
_HEAD = re.compile(r".*\.(score|classifier|classifier\.out_proj)(\.modules_to_save)?\.weight")
_ADVICE = "Merge it into its base with peft's merge_and_unload, and save that to a new folder."
# With any of these set, the adapted matrix is not the stored one plus a product.
_OTHER_METHODS = (
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "layer_replication"),
    *("alora_invocation_tokens", "target_parameters"),
    *("arrow_config", "kasa_config", "monteclora_config"),
)
# Other initialisations, such as PiSSA's, change the base when the adapter is loaded.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")


@dataclasses.dataclass(frozen=True)
class Adapter:
    config: Mapping[str, Any]
    weights: Path

    def scaled(
        self, module: str, down: np.ndarray, up: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns factors such that `up @ down` is added to the module's matrix."""
        patterns = (self.config.get("alpha_pattern") or {}).items()
        own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha, rank = next(own, self.config.get("lora_alpha", 8)), len(down)
        scale = alpha / (rank**0.5 if self.config.get("use_rslora") else rank)
        return down.astype(np.float32), scale * up.astype(np.float32)

    def tokens(self, *, is_head: bool) -> list[int]:
        """Returns the tokens whose rows it holds for the head, or else for the embedding."""
        indices = self.config.get("trainable_token_indices") or []
        if not isinstance(indices, Mapping):
            return indices
        table = LM_HEADS if is_head else _EMBEDDINGS
        return next((x for name, x in indices.items() if _selects(name, table)), [])

    def unties_head(self) -> bool:
        """Returns whether PEFT gives a tied head other weights than the embedding has."""
        own = tuple(f"{head}.{part}" for head in LM_HEADS for part in ("lora_A", TOKEN_ROWS))
        if any(name.startswith(own) for name in names_in_model(self._header()[0])):
            return True
        copied = self.config.get("modules_to_save") or []
        # PEFT ties its copies again only if they are asked for by these two names.
        if self.config.get("ensure_weight_tying") and any(
            x.rpartition(".")[2] in ("embed_tokens", "lm_head") for x in copied
        ):
            return False
        return any(_selects(name, (*_EMBEDDINGS, *LM_HEADS)) for name in copied)

    def changes_a_table(self) -> bool:
        """Returns whether it changes more of the embedding or the language head than some rows."""
        modules = (x.rpartition(".")[0] for x in names_in_model(self._header()[0]))
        return any(x.removesuffix(".lora_A").endswith((*_EMBEDDINGS, *LM_HEADS)) for x in modules)

    def config_changes(self) -> dict[str, Any]:
        """Returns the config of a classification adapter's head, which its base lacks."""
        if self.config.get("task_type") != "SEQ_CLS":
            return {}
        shapes, metadata = self._header()
        for name in filter(_HEAD.fullmatch, shapes):
            own = json.loads(metadata.get(CONFIG_CHANGES, "{}"))
            return score_head_config(shapes[name][0]) | own
        return {"architectures": None}

    def _header(self) -> tuple[dict[str, list[int]], dict[str, str]]:
        """Returns the tensors' shapes by name, and the file's metadata."""
        try:
            with safetensors.safe_open(self.weights, "numpy") as file:
                names = file.keys()
                return {x: file.get_slice(x).get_shape() for x in names}, file.metadata() or {}
        except safetensors.SafetensorError:  # Reading the weights reports it.
            return {}, {}


def _selects(name: str, modules: Iterable[str]) -> bool:
    """Returns whether PEFT takes one of the modules: it takes any whose path ends in the name."""
    return any(name.endswith(x) or x.endswith(name) for x in modules)


def score_head_config(labels: int) -> dict[str, Any]:
    names = [f"LABEL_{index}" for index in range(labels)]
    return {
        "architectures": None,
        "id2label": {str(index): name for index, name in enumerate(names)},
        "label2id": {name: index for index, name in enumerate(names)},
        "num_labels": labels,
        "problem_type": None,
    }


def find_adapter(source: model_files.Source) -> Adapter | None:
    """Returns the model's adapter, if any. Raises ValueError if it is more than plain LoRA."""
    model = model_files.snapshot(source)
    if not (model.with_adapter and (path := model_files.find_file(model, CONFIG))):
        return None
    config = model_files.read_json(path)
    refused = {name: config[name] for name in _OTHER_METHODS if config.get(name)}
    if config.get("peft_type") != "LORA":
        refused["peft_type"] = config.get("peft_type")
    if config.get("init_lora_weights", True) not in _PLAIN_INITS:
        refused["init_lora_weights"] = config["init_lora_weights"]
    if refused:
        raise unsupported(model, f"has {refused}")
    if not (weights := model_files.find_file(model, WEIGHTS)):
        raise unsupported(model, f"has no {WEIGHTS}")
    return Adapter(config, weights)


def names_in_model(names: Iterable[str]) -> dict[str, str]:
    """Maps the names of an adapter's tensors without PEFT's wrappers to those with them."""
    wrappers = re.compile(r"^base_model\.model\.|\.base_layer|\.modules_to_save")
    return {wrappers.sub("", name): name for name in names if ".original_module." not in name}


def unsupported(source: model_files.Source, reason: str) -> ValueError:
    return ValueError(
        f"The PEFT adapter in '{source}' {reason}, and only plain LoRA in safetensors is applied. "
        f"{_ADVICE} To use the base alone, remove {CONFIG}."
    )
