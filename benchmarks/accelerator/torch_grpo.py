"""GRPO in plain PyTorch, on all weights or with LoRA.

It has jaxppo's model, batch and precision. With one gradient step the ratio is 1, so no pass finds
the old log-probs. Nothing is logged.
"""

import contextlib
import functools
import time

import torch
from tokenizers import Tokenizer
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.accelerator import models, sizes, torch_qwen, torch_sampler, torch_tools


def main(workload, option=None):
    work, device = sizes.of(workload), torch_tools.open_device()
    folder, start = models.shared(work.shape), time.perf_counter()
    grpo = GRPO(work, folder, device, torch_tools.compiler(option))
    torch_tools.time_iterations(grpo.iterate, work.iterations, start, device)


def chosen_log_probs(hidden, head, tokens):
    log_probs = (hidden @ head.T).log_softmax(-1, dtype=torch.float32)
    return log_probs.gather(-1, tokens[..., None])[..., 0]


def micro_batches(lengths, most_tokens):
    """Yields the indices of rows of similar lengths, the longest first."""
    rows = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    while rows:
        count = max(most_tokens // lengths[rows[0]], 1)
        count += len(rows) == count + 1  # torch.compile would compile anew for a single row.
        yield rows[:count]
        rows = rows[count:]


class GRPO:
    def __init__(self, work, folder, device, compiler, dtype=torch.bfloat16):
        torch.manual_seed(0)
        self.work, self.dtype, self.device = work, dtype, device
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.prompts = iter(models.prompts_of(work))
        # None compiles once more when a size first changes, and then takes any.
        for_rows = functools.partial(compiler, dynamic=None if work.is_ragged else False)
        self.model = torch_qwen.Qwen(work.shape, work.slots, device, for_rows, compiler)
        self.chosen = for_rows(chosen_log_probs)
        self.reference = torch_qwen.cast(torch_qwen.load(folder, work.shape, device), dtype)
        self.sampling = {name: x.clone() for name, x in self.reference.items()}
        if work.lora_rank:
            self.lora = torch_qwen.LoRA(work.shape, self.reference, work.lora_rank, work.lora_alpha)
            self.masters = self.lora.masters
        else:
            self.masters = {name: x.float().clone() for name, x in self.reference.items()}
        self.params = [x.requires_grad_() for x in self.masters.values()]
        self.optimizer = torch.optim.Adam(self.params, work.learning_rate, eps=1e-8, fused=True)
        choose = compiler(torch_sampler.sample)
        self.sampler = torch_sampler.Sampler(work, self.model, self.sampling, choose)

    def iterate(self):
        """Returns the mean reward, and the number of new tokens."""
        work = self.work
        prompts = [next(self.prompts) for _ in range(work.prompts)]
        ids = [row.ids for row in self.tokenizer.encode_batch(prompts)]
        starts = [len(row) for row in ids for _ in range(work.group_size)]
        self.refresh_sampling_weights()
        ends = self.sampler.generate(ids)
        rows = zip(self.sampler.tokens.tolist(), starts, ends, strict=True)
        texts = self.tokenizer.decode_batch([row[start:end] for row, start, end in rows])
        rewards = torch.tensor(models.early_letters(prompts, texts)).view(work.prompts, -1)
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        advantages = ((rewards - mean) / (std + 1e-4)).flatten()
        self.add_gradients(self.sampler.tokens, starts, ends, advantages)
        torch.nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rewards.mean().item(), sum(ends) - sum(starts)

    @torch.no_grad()
    def refresh_sampling_weights(self):
        if self.work.lora_rank:
            self.lora.merge_into(self.sampling)
        else:
            for name, x in self.sampling.items():
                x.copy_(self.masters[name])

    def add_gradients(self, tokens, starts, ends, advantages):
        """Of the loss's mean over all tokens from `starts` to `ends`."""
        work, count = self.work, sum(ends) - sum(starts)
        # All are sent first, because a copy to the card waits for what it is doing.
        batches = [
            self._micro_batch(rows, tokens, starts, ends, advantages)
            for rows in micro_batches(ends, work.peer_batch_tokens)
        ]
        for *inputs, advantage in batches:
            with torch.no_grad():
                reference = self._log_probs(self.reference, *inputs)
            now = self._log_probs(self._policy_weights(), *inputs)
            kl = (reference - now).expm1() - (reference - now)
            loss = work.kl_coef * kl - advantage * (now - now.detach()).exp()
            (loss.sum() / count).backward()

    def _micro_batch(self, rows, tokens, starts, ends, advantages):
        """Returns its rows, and the flat places and the advantages of their new tokens."""
        slots = torch.arange(ends[rows[0]])
        start, end = (torch.tensor(x)[rows, None] for x in (starts, ends))
        places = ((start <= slots) & (slots < end)).flatten().nonzero()[:, 0]
        advantage = advantages[rows][places // len(slots)]
        return tokens[rows, : len(slots)], places.to(self.device), advantage.to(self.device)

    def _policy_weights(self):
        if self.work.lora_rank:
            return self.lora.attached()
        return torch_qwen.cast(self.masters, self.dtype)

    def _log_probs(self, weights, tokens, places):
        # cuDNN's attention is left out for ragged rows: it builds a plan for each new shape.
        backends = [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
        with sdpa_kernel(backends) if self.work.is_ragged else contextlib.nullcontext():
            hidden = self.model.read(weights, tokens).flatten(0, 1).index_select(0, places - 1)
        return self.chosen(hidden, torch_qwen.head(weights), tokens.flatten()[places])
