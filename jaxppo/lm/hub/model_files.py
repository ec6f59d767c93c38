"""Finding a model's files, in a folder, at one commit on the Hugging Face hub, or under a run."""

import contextlib
import dataclasses
import json
import logging
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxppo._utils.files import local_path
from jaxppo.lm.hub.runs import TrainedRun, stored_tokenization

Source = str | os.PathLike[str]
"""A hub name, such as "distilbert/distilgpt2", a model's or a run's folder, or a `Snapshot`."""

_MAX_LAYERS = 32
_MISSING_FILES = ".jaxppo_no_exist"
"""In a model's part of the cache: an empty file for each that the hub has said a commit lacks."""


@dataclasses.dataclass(frozen=True)
class Snapshot(os.PathLike[str]):
    """A model whose files all come from one place. It prints as its name."""

    name: str
    """A hub name, or an absolute folder."""
    folder: Path
    """For a hub model, the part of the cache that holds the files fetched so far."""
    commit: str | None = None
    with_adapter: bool = True
    """Whether a PEFT adapter among its files is applied."""
    may_untie: bool = True
    """Whether that adapter may untie a tied head from the embedding. Early runs never did."""
    lacks: set[str] = dataclasses.field(default_factory=set, compare=False)
    """Files that the hub need not be asked for again."""
    unanswered: set[str] = dataclasses.field(default_factory=set, compare=False)
    """Files that count as missing by an earlier answer, as the hub is out of reach."""
    base: "Snapshot | None" = None
    """For a run, or an adapter alone: the model under it."""
    run: TrainedRun | None = None

    @property
    def layers(self) -> list["Snapshot"]:
        """Itself, its base, and so on."""
        return [self, *(self.base.layers if self.base else ())]

    @property
    def root(self) -> "Snapshot":
        """The layer that has a config.json and whole weights."""
        return self.layers[-1]

    @property
    def revision(self) -> str | None:
        """The commit or iteration that pins these weights, if a hub model or a run moves on."""
        return str(self.run.iteration) if self.run else self.commit

    def for_edition(self, *, legacy: bool, edition: int) -> "Snapshot":
        """Returns the model with its adapter applied as under these `TokenizationSettings`."""
        base = self.base
        if base and not self.run and edition == 1:
            base = dataclasses.replace(base, with_adapter=True)
        return dataclasses.replace(self, with_adapter=not legacy, may_untie=edition > 1, base=base)

    def __str__(self) -> str:
        return self.name

    def __fspath__(self) -> str:
        return str(self.folder)


def import_transformers() -> ModuleType:
    """Imports transformers without its notice that PyTorch, which we do not need, is missing."""

    def is_relevant(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_relevant)
    try:
        import transformers
    finally:
        logger.removeFilter(is_relevant)
    return transformers


def locate(source: Source) -> str:
    """Returns the name under which transformers finds `source`."""
    folder = local_path(source, "model")
    if folder.is_file():
        raise ValueError(f"The model '{source}' is a file; give the folder that holds config.json.")
    return str(folder) if folder.is_dir() else str(source)


def absolute(source: Source) -> str:
    """Returns a name for `source` that holds in any working directory."""
    name = locate(source)
    return str(Path(name).absolute()) if Path(name).is_dir() else name


def snapshot(source: Source, revision: str | None = None, above: Sequence[str] = ()) -> Snapshot:
    """Resolves which commit or checkpoint a name and a revision stand for.

    `above` names the runs and adapters whose base this is.
    """
    if isinstance(source, Snapshot):
        return source
    name = absolute(source)
    if len(above) > _MAX_LAYERS:
        raise ValueError(f"The model '{above[0]}' rests on itself, by way of '{name}'.")
    if Path(name, "run.json").is_file() and not Path(name, "config.json").is_file():
        return _of_run(name, TrainedRun.at(Path(name), revision), above)
    model = _of_files(source, name, revision)
    if (model.folder / "config.json").is_file():
        return model
    if not (path := model.folder / "adapter_config.json").is_file():
        return model
    adapter = read_json(path)
    base = _base(name, adapter.get("base_model_name_or_path"), adapter.get("revision"), above)
    # In PEFT, an adapter takes the place of one that lies beside its base's weights.
    return dataclasses.replace(model, base=dataclasses.replace(base, with_adapter=bool(base.base)))


def _of_run(name: str, run: TrainedRun, above: Sequence[str]) -> Snapshot:
    commit = run.stored.get("commits", {}).get("model", {}).get("commit")
    base = _base(name, run.stored.get("model"), commit, above)
    settings = stored_tokenization(run.stored)
    base = base.for_edition(legacy=settings["legacy"], edition=settings["edition"])
    return Snapshot(name, run.folder, base=base, run=run)


def _base(name: str, base: Any, revision: str | None, above: Sequence[str]) -> Snapshot:
    try:
        if not (base and isinstance(base, str)):
            raise FileNotFoundError("It names none.")
        return snapshot(
            base, None if Path(base, "config.json").is_file() else revision, [*above, name]
        )
    except FileNotFoundError as error:
        where = "run.json" if Path(name, "run.json").is_file() else "adapter_config.json"
        raise FileNotFoundError(
            f"'{name}' needs the model that it was trained from, {base!r}. {error} If that has "
            f"moved, correct its name in {where}."
        ) from None


def _of_files(source: Source, name: str, revision: str | None) -> Snapshot:
    if Path(name).is_dir():
        if revision is not None:
            raise ValueError(
                f"revision is {revision!r}, but the model '{source}' is a folder, and only a hub "
                "model or a run has revisions. Leave it out."
            )
        return Snapshot(name, Path(name))
    # The cache keeps each commit's files in a folder of that name.
    for filename in ("config.json", "adapter_config.json"):
        if path := _download(name, filename, revision):
            return Snapshot(name, path.parent, path.parent.name)
    at = "" if revision is None else f" at the revision {revision!r}"
    where = "its cache (HF_HUB_OFFLINE is set)" if is_offline() else "the hub"
    raise FileNotFoundError(
        f"The model '{source}' is not a folder, and {where} has no config.json for it{at}. "
        "Check the spelling."
    )


def is_offline() -> bool:
    """Returns whether the user has said that the cache holds all that there is."""
    from huggingface_hub import constants

    return constants.HF_HUB_OFFLINE


def find_file(source: Source, filename: str, *, usual: bool = False) -> Path | None:
    """Returns one of the model's files, downloaded if need be, or None if it has no such file.

    With HF_HUB_OFFLINE, a file of which the cache knows nothing counts as none. If the file is
    `usual`, a warning names it.

    Raises:
        ConnectionError: if the model has the file, or may have it, and the hub is out of reach.
    """
    model = snapshot(source)
    if (path := model.folder / filename).is_file():
        return path
    if model.commit is None or filename in model.lacks:
        return None
    # The client's cache notes a missing file only if the 404 names a commit; a mirror's may not.
    marker = model.folder.parents[1] / _MISSING_FILES / model.commit / filename
    exists = _exists_by_cache(model, filename)
    if exists is False or (model.unanswered and marker.exists()):  # Each try takes half a minute.
        return None
    try:
        if fetched := _download(model.name, filename, model.commit):
            return fetched
    except ConnectionError:
        if exists or not marker.exists():
            raise
        model.unanswered.add(filename)
    if not is_offline():
        with contextlib.suppress(OSError):  # A cache may be read-only.
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    elif exists:
        raise ConnectionError(
            f"HF_HUB_OFFLINE is set, but the cache lacks the {filename} of '{model}'. Run "
            f"`hf download {model}` online."
        )
    elif usual and not marker.exists():
        warnings.warn(
            f"HF_HUB_OFFLINE is set, so the cache is taken to hold all of '{model}', which then "
            f"has no {filename}. To be sure, run `hf download {model}` online.",
            stacklevel=2,
        )
    model.lacks.add(filename)
    return None


def _exists_by_cache(model: Snapshot, filename: str) -> bool | None:
    """Returns whether the model has the file, or None if the client's cache does not tell."""
    import huggingface_hub as hub

    if hub.try_to_load_from_cache(model.name, filename, revision=model.commit) is not None:
        return (model.folder / filename).is_file()
    # Later clients keep the list of a commit's files, from `hf download`.
    if listing := getattr(hub, "get_cached_repo_tree", None):
        with contextlib.suppress(hub.errors.CachedRepoTreeNotFoundError):
            return any(x.path == filename for x in listing(model.name, revision=model.commit))
    return None


def _download(name: str, filename: str, revision: str | None) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, filename, revision=revision))
    except errors.HFValidationError:
        raise FileNotFoundError(
            f"The model '{name}' is neither a folder nor a hub name like 'distilbert/distilgpt2'."
        ) from None
    except errors.RevisionNotFoundError:
        raise FileNotFoundError(
            f"The hub has no revision {revision!r} of '{name}'. Give a branch, a tag or a commit."
        ) from None
    except (errors.EntryNotFoundError, errors.HTTPError, RuntimeError) as error:
        # Version 1.5 raises a RuntimeError when it retries a connection that failed.
        # The client raises one error for an outage and for a mirror's 404; the cause tells which.
        cause = (isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__) or error
        status = cause.response.status_code if isinstance(cause, errors.HfHubHTTPError) else None
        if status in (401, 403) or isinstance(cause, errors.RepositoryNotFoundError):
            raise FileNotFoundError(
                f"The model '{name}' is not a folder, and the hub answered {status} for its "
                f"{filename}. Check the name; a private or gated model needs `hf auth login`."
            ) from error
        if status == 404 or is_offline():
            return None
        answer = f"answered {status}" if status else f"did not answer ({cause!r:.100})"
        raise ConnectionError(
            f"The hub {answer} for the {filename} of '{name}', and its cache cannot stand in. "
            "Try again, or set HF_HUB_OFFLINE=1 if the cache holds every file of the model."
        ) from error


def require_file(source: Source, filename: str) -> Path:
    model = snapshot(source)
    path = model.folder / filename
    if not (path.is_file() or (model.commit and _download(model.name, filename, model.commit))):
        raise FileNotFoundError(
            f"Found no {filename} for the model '{source}'. Give a folder written by "
            "save_pretrained, or a hub name (which needs a connection the first time)."
        )
    return path


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def weight_files(source: Source) -> list[Path]:
    """Returns the safetensors file, or all shards, of the model under any runs and adapters."""
    model = snapshot(source).root
    if single := find_file(model, "model.safetensors"):
        return [single]
    if index := find_file(model, "model.safetensors.index.json"):
        shards = sorted(set(read_json(index)["weight_map"].values()))
        return [require_file(model, shard) for shard in shards]
    raise FileNotFoundError(
        f"Found no model.safetensors for the model '{source}'. Pickled weights (pytorch_model.bin) "
        "can run code and are not read: save the model again with transformers' save_pretrained."
    )
