"""What every public function that may compile runs under."""

import contextlib
from collections.abc import Iterator

from jaxppo._devices import compilation_cache, shared_card
from jaxppo._utils.cache_scope import scope
from jaxppo._utils.messages import printable_errors


@contextlib.contextmanager
def entry_point() -> Iterator[None]:
    """Opens the caches' scope, and makes errors printable.

    It is one decorator, because warnings count the frames up to the user's call.
    """
    shared_card.expect_simulator()
    before, scope.memo = scope.memo, {}
    try:
        with printable_errors(), compilation_cache.enabled():
            yield
    finally:
        scope.memo = before
