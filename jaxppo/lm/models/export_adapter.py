"""Writing LoRA adapters as a folder that PEFT opens."""

import collections
import contextlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxppo.lm.data import Tokenizer
from jaxppo.lm.hub import model_files, peft
from jaxppo.lm.models import export, token_rows, weight_files
from jaxppo.lm.models.architecture import (
    SCORE_HEADS,
    Architecture,
    Params,
    read_architecture,
    read_config,
)
from jaxppo.lm.models.families import FAMILIES
from jaxppo.lm.models.lora import LoRA
from jaxppo.lm.models.tensor_names import stored_tensor
from jaxppo.lm.models.weights import read_params, tensor_shapes, tensors

_BASE = "base"


class _AdapterStack:
    """Joins the adapters of a model and its bases. Those for one matrix add up their ranks."""

    def __init__(self, model: Architecture) -> None:
        self._model = model
        self.factors: dict[str, list[tuple[np.ndarray, np.ndarray]]] = collections.defaultdict(list)
        self.whole: dict[str, np.ndarray] = {}
        self.tokens: set[int] = set()
        """Those whose rows have changed in a table."""
        self.whole_tables = False
        """Whether more than that has."""

    def add_trained(
        self, arrays: Mapping[tuple[str, ...], Any], scale: float, tokens: Sequence[int]
    ) -> None:
        self.tokens.update(tokens)
        for path, array in arrays.items():
            if path[0] == token_rows.ROWS:
                continue
            stored = stored_tensor(self._model, path)
            if path[-1] == "lora_down":
                up = stored.spread(np.asarray(arrays[*path[:-1], "lora_up"]) * scale)
                self.factors[stored.module].append((np.asarray(array), up))
            elif path[-1] != "lora_up":
                self.whole.setdefault(stored.name, np.asarray(array))

    def add_stored(self, source: model_files.Snapshot, adapter: peft.Adapter) -> None:
        model = self._model
        shapes = {x: y for x, y in tensor_shapes(model).items() if x[0] not in model.tables}
        self.tokens.update(*(adapter.tokens(is_head=x != "embedding") for x in model.tables))
        self.whole_tables |= adapter.changes_a_table() or adapter.unties_head()
        with contextlib.ExitStack() as stack:
            own = weight_files.adapter_tensors(source, adapter, model, stack)
            for module in dict.fromkeys(stored_tensor(model, x).module for x in shapes):
                if factors := own.factors(module):
                    self.factors[module].append(adapter.scaled(module, *factors))
            for path in filter(own.has, shapes):
                if path[0] not in SCORE_HEADS:
                    raise ValueError(
                        f"The adapter that the run began with, in '{source}', replaces whole "
                        "weights, so no adapter can stand for both. Export the merged model."
                    )
                name = stored_tensor(model, path).name
                self.whole.setdefault(name, own.read(path, shapes[path].shape))

    def add_earlier(self, source: model_files.Snapshot) -> model_files.Snapshot:
        """Adds the adapters that `source` has, and returns the model under them."""
        for base in source.layers:
            if base.run and not base.run.lora_scale:
                break
            if base.run and base.run.lora_scale:
                weights = base.run.read_weights()
                self.add_trained(weights, base.run.lora_scale, base.run.trained_tokens)
            elif adapter := peft.find_adapter(base):
                self.add_stored(base, adapter)
        return base

    def as_peft(
        self, lora: LoRA, tables: Iterable[tuple[str, np.ndarray]], new_rows: int
    ) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
        """Returns PEFT's tensors, and the entries of its config that describe them."""
        written, ranks, indices = dict(self.whole), {}, {}
        tokens, scale = sorted(self.tokens), lora.alpha / lora.rank
        for module, table in tables if tokens or self.whole_tables else ():
            if self.whole_tables:
                written[f"{module}.weight"] = np.pad(table, [(0, new_rows), (0, 0)])
            else:
                written[f"{module}.{peft.TOKEN_ROWS}"], indices[module] = table[tokens], tokens
        copied = _whole_modules(x for x in written if not x.endswith(peft.TOKEN_ROWS))
        if is_tied := self.whole_tables and self._model.tied_head:
            written[f"{peft.LM_HEADS[0]}.weight"] = table
            copied.append(peft.LM_HEADS[0])
        for module, pairs in self.factors.items():
            downs, ups = zip(*pairs, strict=True)
            written[f"{module}.lora_A.weight"] = np.concatenate(downs)
            written[f"{module}.lora_B.weight"] = np.concatenate(ups, axis=1) / scale
            if (rank := sum(map(len, downs))) != lora.rank:
                ranks[re.escape(module)] = rank
        config: dict[str, Any] = {
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "rank_pattern": ranks,
            "alpha_pattern": {module: scale * rank for module, rank in ranks.items()},
            "target_modules": sorted(self.factors),
            "modules_to_save": copied or None,
            "fan_in_fan_out": FAMILIES[self._model.family].transposed,
            "inference_mode": True,
        }
        config |= {"trainable_token_indices": indices} if indices else {}
        return written, config | ({"ensure_weight_tying": True} if is_tied else {})


def save_adapter(
    folder: str | os.PathLike[str],
    tokenizer: Tokenizer,
    model: Architecture,
    lora: LoRA,
    trained: Params,
    *,
    stop_tokens: Sequence[int] = (),
    config_changes: Mapping[str, Any] | None = None,
) -> Path:
    """Writes the run's adapters, joined with any that its model had, and the tokenizer."""
    path = export.checked_folder(folder, tokenizer.source, peft.WEIGHTS)
    changes = _AdapterStack(model)
    changes.add_trained(tensors(trained), lora.alpha / lora.rank, model.trained_tokens)
    base = changes.add_earlier(tokenizer.source)
    pretrained, config_changes, new_rows = tokenizer.for_export(), dict(config_changes or {}), 0
    if model.head == "score" and model.is_decoder:
        pretrained = _padding_as_in(base, tokenizer, config_changes)
        changes.whole_tables |= _lacks_embedding(base, model)
        if changes.whole_tables and len(pretrained) > model.vocab_size:  # PEFT adds rows for those.
            new_rows = len(pretrained) - model.vocab_size
            config_changes["vocab_size"] = len(pretrained)

    written, layout = changes.as_peft(lora, _tables(tokenizer.source, model, trained), new_rows)
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_CLS" if model.head == "score" else "CAUSAL_LM",
        "base_model_name_or_path": _exported(base, path / _BASE) if base.run else base.name,
        "revision": base.commit,
        **layout,
    }
    settings: dict[str, Any] = {peft.CONFIG: config}
    if stop_tokens:
        settings["generation_config.json"] = {"eos_token_id": list(stop_tokens)}
    named = {f"base_model.model.{x}": np.ascontiguousarray(written[x], "f") for x in written}
    notes = {peft.CONFIG_CHANGES: json.dumps(config_changes)}
    return export.write(path, pretrained, settings, peft.WEIGHTS, named, notes)


def _tables(
    source: model_files.Snapshot, model: Architecture, trained: Params
) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each token table as it is after training, with its module's name in transformers."""
    with contextlib.ExitStack() as stack:
        weights = weight_files.open_weights(source, model, stack, whole=False)
        for name in model.tables:
            table = weights.read((name,), (model.vocab_size, model.width))
            if change := trained.get(token_rows.ROWS):
                table = token_rows.add_to_table(model.trained_tokens, table, change[name])
            is_head = name != "embedding"
            yield peft.LM_HEADS[0] if is_head else stored_tensor(model, (name,)).module, table


def _padding_as_in(
    base: model_files.Snapshot, tokenizer: Tokenizer, config_changes: Mapping[str, Any]
) -> Any:
    """Returns the tokenizer to write. PEFT takes the pad token from the base, not from training."""
    theirs = read_config(base, "none").pad_token_id
    ours = config_changes.get("pad_token_id", read_config(tokenizer.source, "none").pad_token_id)
    if ours != theirs and any(export.may_end_a_text(tokenizer, x) for x in (ours, theirs)):
        raise ValueError(
            f"This reward model was trained with pad_token_id={ours}, but PEFT would take {theirs} "
            f"from '{base}', and read the score at another token. Export the merged model."
        )
    return export.padding_with(tokenizer, theirs)


def _lacks_embedding(base: model_files.Snapshot, model: Architecture) -> bool:
    """Returns whether a tied base stores only its language head, which a classifier ignores."""
    with contextlib.ExitStack() as stack:
        return not (base.run or weight_files.stored_tensors(base, model, stack).has(("embedding",)))


def _exported(base: model_files.Snapshot, folder: Path) -> str:
    """Exports a run that trained all weights, because PEFT cannot open a run."""
    assert base.run
    model = read_architecture(
        base, head="score" if base.run.stored["kind"] == "reward" else "language"
    )
    export.save_pretrained(folder, Tokenizer(base), model, read_params(base, model))
    return str(folder.absolute())


def _whole_modules(names: Iterable[str]) -> list[str]:
    """Names the modules that hold these tensors. PEFT saves RoBERTa's `classifier` as one."""
    modules = (name.rpartition(".")[0] for name in names)
    return sorted({"classifier" if x.startswith("classifier.") else x for x in modules})
