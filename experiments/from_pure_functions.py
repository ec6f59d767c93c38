"""PPO on every device with `jax.pmap` and the pure functions alone: no Config and no runner."""

import functools
import sys

import jax
import optax
from flax import linen as nn

from jaxppo import distributions, envs, gae, losses, masked, rollout

ENVS, TIME, EPOCHS = 16, 64, 12  # On each device.
env, optimizer = envs.CartPole(), optax.adam(3e-3)
actor, critic = (nn.Sequential([nn.Dense(64), nn.tanh, nn.Dense(size)]) for size in (2, 1))


def loss(params, steps, advantage, target):
    policy = distributions.Categorical(actor.apply(params[0], steps.observation))
    surrogate = losses.clipped_surrogate(policy.log_prob(steps.action), steps.extras, advantage)
    value = critic.apply(params[1], steps.observation)[..., 0]
    return (surrogate + 0.5 * losses.value_loss(value, target)).mean()


@functools.partial(jax.pmap, axis_name="device")
def iteration(params, adam, state, key):
    def act(observation, key):
        policy = distributions.Categorical(actor.apply(params[0], observation))
        action = policy.sample(key)
        return action, policy.log_prob(action)

    def epoch(carry, _):
        # Take the mean of the gradients, not the gradient of the mean: replicas must stay equal.
        gradient = jax.lax.pmean(jax.grad(loss)(carry[0], steps, advantage, target), "device")
        updates, adam = optimizer.update(gradient, carry[1])
        return (optax.apply_updates(carry[0], updates), adam), None

    state, steps = rollout.scan(env, act, state, key, TIME)
    seen = steps.observation, steps.next_observation
    value, next_value = (critic.apply(params[1], x)[..., 0] for x in seen)
    raw = gae(0.05 * steps.reward, value, next_value, steps.terminated, steps.truncated, 0.98)
    advantage, target = masked.normalize(raw, jax.numpy.ones_like(raw, bool)), raw + value
    (params, adam), _ = jax.lax.scan(epoch, (params, adam), length=EPOCHS)
    return params, adam, state, steps.terminated.sum()


@jax.pmap
def start(key):
    params = [net.init(jax.random.key(0), jax.numpy.zeros(4)) for net in (actor, critic)]
    return params, optimizer.init(params), rollout.reset(env, key, ENVS)


devices = jax.local_device_count()
iterations = -(-(int(sys.argv[1]) if len(sys.argv) > 1 else 200_000) // (devices * ENVS * TIME))
first, *keys = jax.random.split(jax.random.key(1), (iterations + 1, devices))
params, adam, state = start(first)
for index, key in enumerate(keys, 1):
    params, adam, state, falls = iteration(params, adam, state, key)
    if index % 20 == 0 or index == iterations:
        print(f"iteration {index}: {falls.sum()} falls in {devices * ENVS * TIME} steps")
