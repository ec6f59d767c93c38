"""Digests that are stored in place of users' texts, any of which may be a secret."""

import dataclasses
import hashlib
from typing import Any, Self


class Keywords(dict[str, Any]):
    """Arguments by name, which may be stored. The keys of any other dict are a user's text."""


@dataclasses.dataclass(frozen=True)
class Digest:
    """A SHA-256 hash. It is no JSON, so it cannot be stored without a salt."""

    sha256: str = dataclasses.field(repr=False)

    @classmethod
    def of(cls, data: str | bytes | memoryview) -> Self:
        raw = data.encode(errors="backslashreplace") if isinstance(data, str) else data
        return cls(hashlib.sha256(raw).hexdigest())

    def salted(self, salt: str) -> dict[str, str]:
        """Returns enough to notice a change, and too little to confirm a guessed secret."""
        # Formats 1 and 2 had no salt.
        return {"digest": self.of(salt + self.sha256).sha256[:8] if salt else self.sha256[:6]}


def salted(tree: Any, salt: str) -> Any:
    """Turns each digest in nested dicts and lists into JSON."""
    if isinstance(tree, dict):
        return {name: salted(x, salt) for name, x in tree.items()}
    if isinstance(tree, list):
        return [salted(x, salt) for x in tree]
    return tree.salted(salt) if isinstance(tree, Digest) else tree


def holds_digest(stored: Any) -> bool:
    """Returns whether a text has been left out of some stored JSON."""
    if isinstance(stored, dict):
        return stored.keys() == {"digest"} or any(map(holds_digest, stored.values()))
    return isinstance(stored, list) and any(map(holds_digest, stored))
