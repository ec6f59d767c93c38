"""The plain-PyTorch peers of `make accelerator` do the work that they are timed for."""

import dataclasses

import gymnasium
import numpy as np
import torch
import transformers

from benchmarks.accelerator import models, sizes, torch_grpo, torch_ppo, torch_qwen

CPU = torch.device("cpu")


def as_it_is(function):
    return function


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


def test_each_seed_of_a_batch_learns_cartpole():
    work = dataclasses.replace(sizes.of("seeds"), envs=16, learning_rate=1e-3)
    ppo = torch_ppo.PPO(work, 2, CPU, as_it_is)
    for _ in range(12):
        ppo.iterate()
    assert (ppo.age.mean(1) > 50).all()  # A random policy's episodes are about 13 steps old.


def test_the_model_gives_transformers_logits_with_and_without_its_cache():
    shape = dataclasses.replace(sizes.of("grpo").shape, layers=2)
    folder, tokens = models.write("model", shape), torch.arange(14).view(2, 7) * 31
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    wanted = theirs(tokens).logits.detach()
    model, weights = torch_qwen.Qwen(shape, 7, CPU), torch_qwen.load(folder, shape, CPU)
    cache = model.empty_cache(2, torch.float32)
    spans = slice(0, 5), slice(5, 6), slice(6, 7)
    in_parts = [model.hidden(weights, tokens[:, at], model.slots[at], cache) for at in spans]
    for hidden in model.hidden(weights, tokens, model.slots), torch.cat(in_parts, 1):
        np.testing.assert_allclose(hidden @ weights["embedding"].T, wanted, atol=1e-5)


def test_grpo_raises_its_reward():
    class Quick(sizes.GRPO):
        learning_rate = 1e-2

    work = Quick(**vars(sizes.of("grpo")) | {"iterations": 30, "group_size": 8})
    grpo = torch_grpo.GRPO(work, models.write("model", work.shape), CPU, as_it_is)
    rewards = [grpo.iterate() for _ in range(work.iterations)]
    assert np.mean(rewards[-5:]) > np.mean(rewards[:5]) + 0.2
