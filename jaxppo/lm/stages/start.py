"""What building any stage's task begins and ends with: its model, and the runner's hooks."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxppo._backends import compiler
from jaxppo._devices import processes, sharding
from jaxppo.lm.data import TokenizationSettings, Tokenizer, refuse_quoted_flags
from jaxppo.lm.hub import model_files
from jaxppo.lm.models import (
    LanguagePolicy,
    LoRA,
    by_layer,
    digests,
    load_params,
    read_architecture,
    resolve_dtype,
    token_rows,
)
from jaxppo.lm.rewards import LoadedRewardModel
from jaxppo.task import Compilation, Storage, Task, TaskHooks, Transfer, Weights
from jaxppo.types import Array, Tree, Variables

_COMMIT_LENGTH = 40


class StageStart:
    """What a stage settles when it begins. A resumed run keeps what its record says."""

    def __init__(self, config: Any, resumed: Mapping[str, Any] | None) -> None:
        self.config, self.resumed = config, resumed or {}
        self.mesh = sharding.make_mesh(config.devices, config.model_shards)
        sharding.check_rows("batch_size", config.batch_size, self.mesh)
        if resumed:
            self.dtype, own = resumed["dtype"], TokenizationSettings.from_record(resumed)
        else:
            refuse_quoted_flags(config.chat_template_kwargs)
            self.dtype = resolve_dtype(config.dtype)
            own = TokenizationSettings(config.chat_template_kwargs)
        if config.dtype not in ("auto", self.dtype):
            raise ValueError(
                f"dtype is {config.dtype!r}, but the run that resumes has {self.dtype!r}. Restore "
                "that to resume, or choose another run_dir; init_from carries the weights over."
            )
        # All processes take the first one's date.
        self.tokenization = TokenizationSettings.from_record(processes.gather(own.to_record())[0])
        self._commits: dict[str, Any] = {}

    def pin(self, role: str, model: model_files.Source, revision: str | None) -> str | None:
        """Returns a model's commit or checkpoint, the same in every process, and records it."""
        wanted = stored_commit(self.resumed, role, model, revision)
        commit = processes.by_first(lambda: model_files.snapshot(model, wanted).revision)
        if commit is None:
            return revision
        asked = revision if wanted == revision else self.resumed["commits"][role]["revision"]
        name = model_files.absolute(model)
        self._commits[role] = {"model": name, "revision": asked, "commit": commit}
        return commit

    @functools.cached_property
    def source(self) -> model_files.Snapshot:
        """The model to train. It may have to be fetched, so quicker checks can go first."""
        model = self.config.model
        return self.tokenization.open(model, self.pin("model", model, self.config.revision))

    def language_model(self, template: Any = None) -> tuple[LanguagePolicy, Tokenizer]:
        return open_language_model(
            *(self.source, self.tokenization, template, self.config.lora, self.resumed),
            compute_dtype=self.dtype,
            remat=self.config.remat,
        )

    def record(self, policy: LanguagePolicy, tokenizer: Tokenizer) -> dict[str, Any]:
        """Returns what every stage stores in `run.json`."""
        return {
            "model": self.source.name,
            "commits": self._commits,
            "dtype": self.dtype,
            **self.tokenization.to_record(),
            "trained_tokens": policy.model.trained_tokens or None,
            "digests": digests.of_model("model", policy.model, tokenizer),
        }

    def hooks(
        self,
        record: Callable[[], Mapping[str, Any]],
        agent: Callable[[Mapping[str, Any], Tree, Tree], Any],
        pinned: Sequence[str] = (),
        reward_models: Sequence[LoadedRewardModel] = (),
        **others: Any,
    ) -> TaskHooks:
        """Completes a stage's own hooks, the `others`, with those that all stages share.

        `agent` takes the record, the trained weights, and any base that they adapt. `pinned` names
        more entries of the record that a resumed run must keep.
        """
        record, base = functools.cache(record), dict[str, Tree]()

        def read_variables(policy: LanguagePolicy, key: Array) -> Variables:
            for loaded in reward_models:
                jax.block_until_ready(loaded.params)  # A faulty file should not wait for a rollout.
            variables = policy.init(key, functools.partial(load_params, mesh=self.mesh))
            base.update(variables.frozen["reference"] if policy.lora else {})
            return variables

        pinned = "commits", "dtype", "trained_tokens", *self.tokenization.to_record(), *pinned
        return TaskHooks(
            storage=Storage(record, Transfer(("lora",), _adopt), () if self.resumed else pinned),
            compilation=Compilation(lambda *_: compiler.for_large_model()),
            make_agent=lambda weights: agent(record(), weights.params["actor"], base or None),
            read_variables=read_variables,
            any_seed=False,
            with_optimizer=by_layer,
            **others,
        )


def stored_commit(
    record: Mapping[str, Any], role: str, model: model_files.Source, revision: str | None
) -> Any:
    """Returns the revision to read: the run's, unless another model or revision is asked for."""
    known = record.get("commits", {}).get(role)
    if not known or revision not in (None, known["revision"]):
        return revision
    name = model_files.absolute(model)
    # A run that has moved still has the checkpoint, whose number is far shorter than a commit.
    has_moved = len(known["commit"]) < _COMMIT_LENGTH and Path(name, "run.json").is_file()
    return known["commit"] if has_moved or known["model"] == name else revision


def open_language_model(
    source: model_files.Snapshot,
    tokenization: TokenizationSettings,
    template: Any,
    lora: LoRA | None,
    record: Mapping[str, Any],
    **options: Any,
) -> tuple[LanguagePolicy, Tokenizer]:
    """Reads all but the weights. A run with a `record` keeps the tokens whose rows LoRA trains."""
    model = read_architecture(source, **options)
    tokenizer = Tokenizer(source, model.vocab_size, tokenization, template)
    tokens = record.get("trained_tokens") or ()
    if lora and lora.added_tokens and not record:
        tokens = token_rows.added_tokens(tokenizer, model)
    model = dataclasses.replace(model, trained_tokens=tuple(tokens))
    return LanguagePolicy(model=model, temperature=1.0, lora=lora, source=source), tokenizer


def _adopt(
    task: Task, record: Mapping[str, Any], read: Callable[..., Weights], like: Weights
) -> tuple[Weights, None]:
    """Reads `init_from`'s weights. Rows that the other run did not train start unchanged."""
    actor, theirs = dict(like.params["actor"]), record["agent"].get("trained_tokens")
    if not (rows := actor.pop(token_rows.ROWS, None)):
        return read(like), None
    if theirs:
        if theirs != list(task.hooks.storage.record()["trained_tokens"]):
            raise ValueError(
                "init_from's run trained the rows of other added tokens than this model has. Give "
                "that run as the model instead."
            )
        return read(like), None
    weights = read(like._replace(params=like.params | {"actor": actor}))
    zeros = {token_rows.ROWS: jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), rows)}
    params = weights.params | {"actor": weights.params["actor"] | zeros}
    return weights._replace(params=params), None
