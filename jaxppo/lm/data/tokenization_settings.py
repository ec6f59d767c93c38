"""What, besides a model's files, decides the tokens that it reads in one run."""

import dataclasses
import datetime
from collections.abc import Mapping
from typing import Any

from jaxppo.lm.hub import model_files, stored_tokenization


@dataclasses.dataclass(frozen=True)
class TokenizationSettings:
    template_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The config's `chat_template_kwargs`."""
    date: datetime.date = dataclasses.field(default_factory=datetime.date.today)
    """What a chat template takes for today."""
    legacy: bool = False
    """For runs from before these settings, which are of edition 1 too: a prompt gets all that its
    tokenizer adds, rows give a template no arguments, a completion loses its special tokens, and
    a PEFT adapter is ignored."""
    edition: int = 2
    """The version of the rules for rows and chats. A run keeps the one that it began with."""

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "TokenizationSettings":
        stored = stored_tokenization(record)
        date = datetime.date.fromisoformat(stored["date"])
        return cls(stored["chat_template_kwargs"], date, stored["legacy"], stored["edition"])

    def to_record(self) -> dict[str, Any]:
        arguments, date = dict(self.template_arguments), self.date.isoformat()
        rules = {"legacy": self.legacy, "edition": self.edition}
        return {"reading": {"chat_template_kwargs": arguments, "date": date} | rules}

    def open(self, source: model_files.Source, revision: str | None = None) -> model_files.Snapshot:
        model = model_files.snapshot(source, revision)
        return model.for_edition(legacy=self.legacy, edition=self.edition)
