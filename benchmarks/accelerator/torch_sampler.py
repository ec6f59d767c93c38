"""Generation in plain PyTorch. A step is one CUDA graph, which shrinks as rows finish."""

import functools
import itertools

import torch

from benchmarks.accelerator import torch_qwen, torch_tools

_STEPS_BETWEEN_LOOKS = 32  # A look at which rows have finished waits for the card.
_FEWEST_ROWS = 64  # Below this, a step's time is that of its weights and its number of kernels.
_SLOTS_AT_A_TIME = 256


def sample(hidden, head):
    """As `multinomial` does it, without the checks that would wait for the card."""
    chances = (hidden @ head.T).softmax(-1, dtype=torch.float32)
    return (chances / torch.empty_like(chances).exponential_()).argmax(-1)


class Sampler:
    """It reads `weights` where they are, so change them in place."""

    @torch.no_grad()
    def __init__(self, work, model, weights, choose=sample, fewest_rows=_FEWEST_ROWS):
        self.work, self.model, self.weights, self.choose = work, model, weights, choose
        device = weights["norm"].device
        self.cache = model.empty_cache(work.rows, weights["embedding"].dtype)
        self.tokens = torch.zeros(work.rows, work.slots, dtype=torch.long, device=device)
        # For each row of the cache: its row of `tokens`, its last position, and if it goes on.
        self.rows = torch.arange(work.rows, device=device)
        self.positions = torch.zeros_like(self.rows)
        self.running = torch.zeros_like(self.rows, dtype=torch.bool)

        halves = range(1, (work.rows // fewest_rows).bit_length() if work.stop_tokens else 0)
        self.heights = sorted(work.rows >> n for n in (0, *halves))
        self.lengths = [*range(_SLOTS_AT_A_TIME, work.slots, _SLOTS_AT_A_TIME), work.slots]
        self.steps = {
            size: torch_tools.replayed(functools.partial(self._add_token, *size), device)
            for size in itertools.product(self.heights, self.lengths)
        }
        # All graphs are captured now, and none in an iteration that is timed.
        for step, _ in itertools.product(self.steps.values(), range(torch_tools.CALLS_TO_CAPTURE)):
            step()

    @torch.no_grad()
    def generate(self, prompts):
        """Fills `tokens` with a group of rows for each prompt's ids, and returns their ends."""
        work, device = self.work, self.tokens.device
        padded = [ids + [0] * (work.prompt_tokens - len(ids)) for ids in prompts]
        padded = torch.tensor(padded, device=device)
        self.model.read(self.weights, padded, self.cache)
        self.tokens[:, : work.prompt_tokens] = padded.repeat_interleave(work.group_size, 0)
        last = torch.tensor([len(ids) - 1 for ids in prompts])
        self.positions.copy_(last.repeat_interleave(work.group_size))
        self.rows.copy_(torch.arange(work.rows))
        self.running.fill_(True)

        height, longest = work.rows, max(map(len, prompts))
        for done in range(work.new_tokens):
            if work.stop_tokens and done % _STEPS_BETWEEN_LOOKS == 0:
                if not (running := int(self.running.sum())):
                    break
                if (enough := next(n for n in self.heights if n >= running)) < height:
                    self._move_running_rows_up(height := enough)
            self.steps[height, next(n for n in self.lengths if n >= longest + done)]()
        return (self.positions[self.rows.argsort()] + 1).tolist()

    def _add_token(self, height, length):
        rows, positions, running = (x[:height] for x in (self.rows, self.positions, self.running))
        last = self.tokens[rows, positions]
        hidden = self.model.step(self.weights, last, positions, self.cache, length)
        token = self.choose(hidden, torch_qwen.head(self.weights))
        positions += running
        self.tokens[rows, positions] = torch.where(running, token, last)
        running &= token < self.work.stop_ids.start

    def _move_running_rows_up(self, height):
        order = self.running.int().argsort(descending=True, stable=True)
        for x in self.rows, self.positions, self.running:
            x.copy_(x[order])
        for store in itertools.chain(*self.cache):
            store[:height] = store[order[:height]]
