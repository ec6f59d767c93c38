"""The plain-PyTorch peers of `make accelerator` do the work that they are timed for."""

import dataclasses

import gymnasium
import numpy as np
import peft
import pytest
import torch
import transformers

from benchmarks.accelerator import (
    models,
    sizes,
    torch_grpo,
    torch_ppo,
    torch_recurrent,
    torch_sampler,
    torch_tools,
)

CPU, as_it_is = torch.device("cpu"), torch_tools.compiler(None)
JOINED = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "mix": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
}


def test_cartpole_moves_and_falls_as_gymnasiums():
    env, fell = gymnasium.make("CartPole-v1"), False
    observation, _ = env.reset(seed=0)
    env.action_space.seed(0)
    while not fell:
        action = env.action_space.sample()
        state, ended = torch_ppo.cartpole(torch.tensor(observation), torch.tensor(bool(action)))
        observation, _, fell, *_ = env.step(action)
        np.testing.assert_allclose(state, observation, atol=1e-6)
        assert ended == fell


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_each_seed_of_a_batch_learns_cartpole(dtype):
    work = sizes.Training("CartPole-v1", 16, 12, learning_rate=1e-3, dtype=dtype)
    ppo = torch_ppo.PPO(work, 2, CPU, as_it_is)
    for _ in range(work.iterations):
        ppo.iterate()
    assert (ppo.age.mean(1) > 50).all()  # A random policy's episodes are about 13 steps old.


@pytest.mark.parametrize("memory", ["GRU", "MinGRU"])
def test_a_recurrent_peer_learns_from_the_policy_that_acted(memory):
    work = sizes.Training(
        "CartPole-v1", 32, 12, 32, epochs=2, minibatches=2, learning_rate=3e-3, memory=memory
    )
    ppo = torch_recurrent.RecurrentPPO(work, 1, CPU, as_it_is)
    for _ in range(work.iterations):
        ppo.iterate()
    assert ppo.age.mean() > 30
    before = ppo.memory.clone()
    batch, keep = ppo.collect()
    lean, _ = ppo.heads(ppo.unroll(batch, before, keep).flatten(1, 2))
    action, log_prob = batch.flatten(1, 2)[..., 4:6].unbind(-1)
    assert not keep.all()
    torch.testing.assert_close(torch_ppo.log_prob_of(lean, action > 0), log_prob)


def plain_gru(x, memory, kernel):
    eye = torch.eye(x.shape[-1], dtype=x.dtype)
    return torch.stack([torch.gru_cell(x[i], memory[i], eye, kernel[i].T) for i in range(2)])


def plain_min_gru(x, memory):
    gate, candidate = x.chunk(2, -1)
    return (1 - gate.sigmoid()) * memory + gate.sigmoid() * candidate


@pytest.mark.parametrize("steps", [5, 128])
@pytest.mark.parametrize(
    ("cell", "step"), [(torch_recurrent.GRU, plain_gru), (torch_recurrent.MinGRU, plain_min_gru)]
)
def test_a_memory_has_the_outputs_and_gradients_of_a_plain_loop(cell, step, steps):
    torch.manual_seed(0)
    inputs, first, kernel, weights = (
        torch.randn(2, *shape, dtype=torch.float64)
        for shape in [(steps, 3, cell.gates * 4), (3, 4), (4, 12), (steps, 3, 4)]
    )
    keep = (torch.rand(1, steps, 3, 1) > 0.1).double()
    learned = [inputs.requires_grad_(), *[kernel.requires_grad_()] * (cell is torch_recurrent.GRU)]
    memory, wanted = first, []
    for t in range(steps):
        wanted.append(step(inputs[:, t], memory, *learned[1:]))
        memory = wanted[-1] * keep[:, t]
    found, wanted = (
        (outputs, *torch.autograd.grad(outputs, learned, weights))
        for outputs in (
            cell.apply(cell.parts, inputs, first, keep, *learned[1:]),
            torch.stack(wanted, 1),
        )
    )
    torch.testing.assert_close(found, wanted)


def both_sides(workload):
    """The peer in float32, and transformers' model, with PEFT's copy of any random adapters."""
    work = sizes.of(workload)
    shape = dataclasses.replace(work.shape, layers=2)
    work = dataclasses.replace(work, shape=shape, new_tokens=24, stop_tokens=48, shortest_prompt=2)
    folder = models.shared(shape)
    grpo = torch_grpo.GRPO(work, folder, CPU, as_it_is, torch.float32)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if rank := work.lora_rank:
        config = peft.LoraConfig(r=rank, lora_alpha=work.lora_alpha, target_modules="all-linear")
        peft.inject_adapter_in_model(config, theirs)
        for matrix, parts in ((f"{i}/{x}", parts) for i in "01" for x, parts in JOINED.items()):
            down, up = (grpo.masters[f"{matrix}_lora_{x}"].data for x in ("down", "up"))
            modules = [theirs.get_submodule(f"model.layers.{matrix[0]}.{x}") for x in parts]
            ups = [module.lora_B.default.weight.data.normal_(std=0.02) for module in modules]
            up.copy_(torch.block_diag(*ups))
            down.copy_(torch.cat([module.lora_A.default.weight.data for module in modules]))
    grpo.refresh_sampling_weights()
    return grpo, theirs


@pytest.mark.parametrize("workload", ["grpo-ragged", "grpo-7b"])
def test_each_token_is_drawn_from_transformers_logits_as_the_batch_shrinks(workload, monkeypatch):
    monkeypatch.setattr(torch_sampler, "_STEPS_BETWEEN_LOOKS", 2)
    monkeypatch.setattr(torch_sampler, "_SLOTS_AT_A_TIME", 8)
    (grpo, theirs), steps = both_sides(workload), []
    work, prompts = grpo.work, [[5, 6, 7], [9, 8, 7, 6, 5, 4, 3]]

    def choose(hidden, head):
        steps.append(hidden @ head.T)
        if sampler:
            places = zip(sampler.rows.tolist(), sampler.positions.tolist(), strict=True)
            logits.update(zip(places, steps[-1], strict=False))
        return torch_sampler.sample(hidden, head)

    sampler, logits = None, {}
    sampler = torch_sampler.Sampler(work, grpo.model, grpo.sampling, choose, fewest_rows=2)
    for prompts_now in prompts[::-1], prompts:  # The second finds a used cache.
        steps.clear()
        ends = sampler.generate(prompts_now)
    assert len(steps[-1]) < len(steps[0])
    for row, end in enumerate(ends):
        tokens, prompt = sampler.tokens[row, :end], prompts[row // work.group_size]
        *body, last = tokens[len(prompt) :].tolist()
        assert tokens[: len(prompt)].tolist() == prompt
        assert not set(body) & set(work.stop_ids)
        assert last in work.stop_ids or len(body) + 1 == work.new_tokens
        found = torch.stack([logits[row, at] for at in range(len(prompt) - 1, end - 1)])
        wanted = theirs(tokens[None]).logits[0, len(prompt) - 1 : -1].detach()
        np.testing.assert_allclose(found, wanted, atol=1e-4)


@pytest.mark.parametrize("workload", ["grpo-ragged", "grpo-7b"])
def test_ragged_micro_batches_give_the_gradient_of_one_row_at_a_time(workload):
    grpo, theirs = both_sides(workload)
    reference = transformers.AutoModelForCausalLM.from_pretrained(theirs.name_or_path).float()
    tokens, advantages = torch.randint(512, (6, 32)), torch.randn(6)
    starts, ends = [3, 8, 2, 5, 5, 7], [4, 32, 20, 9, 27, 15]
    grpo.add_gradients(tokens, starts, ends, advantages)
    for row, start, end, advantage in zip(tokens, starts, ends, advantages, strict=True):
        now, before = (
            model(row[None, :end])
            .logits[0]
            .log_softmax(-1)[range(start - 1, end - 1), row[start:end]]
            for model in (theirs, reference)
        )
        loss = 0.04 * ((before - now).exp() - (before - now) - 1) - advantage * now
        (loss.sum() / (sum(ends) - sum(starts))).backward()
    modules = [theirs.get_submodule(f"model.layers.0.{name}") for name in JOINED["qkv"]]
    if grpo.work.lora_rank:
        found = grpo.masters["0/qkv_lora_up"].grad
        wanted = torch.block_diag(*(module.lora_B.default.weight.grad for module in modules))
    else:
        found, wanted = grpo.masters["0/qkv"].grad, torch.cat([x.weight.grad for x in modules])
    np.testing.assert_allclose(found, wanted, atol=1e-4 * wanted.abs().max().item())


def test_grpo_raises_its_reward():
    class Quick(sizes.GRPO):
        learning_rate = 1e-2

    work = Quick(**vars(sizes.of("grpo")) | {"iterations": 30, "group_size": 8})
    grpo = torch_grpo.GRPO(work, models.shared(work.shape), CPU, as_it_is)
    rewards = [grpo.iterate()[0] for _ in range(work.iterations)]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2
