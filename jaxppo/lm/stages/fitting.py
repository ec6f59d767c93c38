"""Leaves out the chats for which a model has no room: cut, they would lose their head."""

import itertools
import warnings
from collections.abc import Iterable, Iterator

from jaxppo.lm.conversations import ConversationEnv
from jaxppo.lm.data import Input, Prompt, Prompts
from jaxppo.lm.models import Sampler


class Fitting:
    """Encodes prompts one by one, so that a short run on much data starts quickly."""

    def __init__(
        self, sampler: Sampler, partner: ConversationEnv | None, rows: Prompts, origin: str
    ):
        self._sampler, self._partner, self._rows, self._origin = sampler, partner, rows, origin
        self.left_out: list[int] = []

    def first(
        self, order: Iterable[int], most: int | None = None
    ) -> Iterator[tuple[int, Prompt, Input | None]]:
        """The number, the prompt and the tokens of the first rows that fit. An env's has none."""
        kept = 0
        for found in itertools.islice(self._fitting(order), most):
            kept += 1
            yield found
        if self.left_out:
            message = (
                f"{self._origin}: {len(self.left_out):,} chats are longer than the "
                f"{self._sampler.max_prompt_tokens:,} tokens that max_prompt_tokens, or the "
                "model's positions less max_new_tokens, allow."
            )
            if not kept:
                raise ValueError(f"{message} That leaves no prompt.")
            warnings.warn(f"{message} They are left out.", stacklevel=2)

    def _fitting(self, order: Iterable[int]) -> Iterator[tuple[int, Prompt, Input | None]]:
        sampler = self._sampler
        for number in map(int, order):
            if not (prompt := self._rows.prompts[number]):
                yield number, prompt, None
                continue
            if self._partner:
                prompt = self._partner.first_messages(self._rows, number)
            encoded = sampler.tokenizer.encode_prompt(prompt, sampler.max_prompt_tokens)
            if encoded.truncated and not sampler.may_cut(prompt):
                self.left_out.append(number)
            else:
                yield number, prompt, encoded


def fitting_rows(sampler: Sampler, partner: ConversationEnv | None, rows: Prompts) -> Prompts:
    found = Fitting(sampler, partner, rows, "prompts").first(range(len(rows)))
    return rows.take(number for number, *_ in found)
