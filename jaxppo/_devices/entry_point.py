"""What every public function that may compile runs under."""

import contextlib
from collections.abc import Iterator

from jaxppo._devices import compilation_cache
from jaxppo._utils.messages import printable_errors


@contextlib.contextmanager
def entry_point() -> Iterator[None]:
    """One decorator for both, because warnings count the frames up to the user's call."""
    with printable_errors(), compilation_cache.enabled():
        yield
