"""GRPO in plain PyTorch, with a CUDA graph for decoding.

It has jaxppo's model, batch and precision. It does a little less: with one gradient step the ratio
is 1, so no pass finds the old log-probs, and nothing is logged.
"""

import time

import torch
from tokenizers import Tokenizer

from benchmarks.accelerator import models, sizes, torch_qwen, torch_tools


def main(workload, option=None):
    work, device = sizes.of(workload), torch_tools.open_device()
    folder, start = models.write("model", work.shape), time.perf_counter()
    grpo = GRPO(work, folder, device, torch_tools.compiler(option))
    torch_tools.time_iterations(grpo.iterate, work.iterations, work.steps, start, device)


def chosen_log_probs(hidden, embedding, tokens):
    log_probs = (hidden @ embedding.T).log_softmax(-1, dtype=torch.float32)
    return log_probs.gather(-1, tokens[..., None])[..., 0]


def sample(hidden, embedding):
    """As `multinomial` does it, without the checks that would wait for the card."""
    chances = (hidden @ embedding.T).softmax(-1, dtype=torch.float32)
    return (chances / torch.empty_like(chances).exponential_()).argmax(-1)


class GRPO:
    def __init__(self, work, folder, device, compiler):
        torch.manual_seed(0)
        self.work, self.chosen, self.sample = work, compiler(chosen_log_probs), compiler(sample)
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.prompts = iter(models.prompts(work.prompts * work.iterations, work.prompt_tokens))
        length = work.prompt_tokens + work.new_tokens
        self.model = torch_qwen.Qwen(work.shape, length, device, compiler)
        self.masters = torch_qwen.load(folder, work.shape, device)
        self.reference, self.sampling = (
            {name: x.clone() for name, x in torch_qwen.cast(self.masters, torch.bfloat16).items()}
            for _ in range(2)
        )
        self.params = [x.requires_grad_() for x in self.masters.values()]
        self.optimizer = torch.optim.Adam(self.params, work.learning_rate, eps=1e-5, fused=True)
        self.cache = self.model.empty_cache(work.rows, torch.bfloat16)
        self.tokens = torch.zeros(work.rows, length, dtype=torch.long, device=device)
        self.position = torch.zeros(1, dtype=torch.long, device=device)
        self.add_token = torch_tools.replayed(self.add_token, device)

    def iterate(self):
        work = self.work
        prompts = [next(self.prompts) for _ in range(work.prompts)]
        rewards = models.early_letters(prompts, self.generate(prompts))
        rewards = torch.tensor(rewards, device=self.tokens.device).view(work.prompts, -1)
        std, mean = torch.std_mean(rewards, 1, keepdim=True)
        advantages = ((rewards - mean) / (std + 1e-4)).view(-1, 1)
        parts = (x.chunk(work.micro_batches) for x in (self.tokens, advantages))
        for tokens, advantage in zip(*parts, strict=True):
            with torch.no_grad():
                reference = self.log_probs(self.reference, tokens)
            now = self.log_probs(torch_qwen.cast(self.masters, torch.bfloat16), tokens)
            kl = (reference - now).expm1() - (reference - now)
            loss = work.kl_coef * kl - advantage * (now - now.detach()).exp()
            (loss.mean() / work.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(self.params, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return rewards.mean().item()

    def log_probs(self, weights, tokens):
        first = self.work.prompt_tokens
        hidden = self.model.hidden(weights, tokens, self.model.slots)[:, first - 1 : -1]
        return self.chosen(hidden, weights["embedding"], tokens[:, first:])

    @torch.no_grad()
    def generate(self, prompts):
        work, first = self.work, self.work.prompt_tokens
        for name, x in self.sampling.items():
            x.copy_(self.masters[name])
        ids = torch.tensor([row.ids for row in self.tokenizer.encode_batch(prompts)])
        self.tokens[:, :first] = ids.repeat_interleave(work.group_size, 0)
        before = self.tokens[:, : first - 1], self.model.slots[: first - 1]
        self.model.hidden(self.sampling, *before, self.cache)
        self.position.fill_(first - 1)
        for _ in range(work.new_tokens):
            self.add_token()
        return self.tokenizer.decode_batch(self.tokens[:, first:].tolist())

    def add_token(self):
        last = self.tokens.index_select(1, self.position)
        hidden = self.model.hidden(self.sampling, last, self.position, self.cache)
        self.position.add_(1)
        self.tokens.index_copy_(1, self.position, self.sample(hidden, self.sampling["embedding"]))
