"""One policy on every device with `jax.pmap`, from `task.iterate`."""

import jax
from common import options

import jaxppo

devices, (steps, _) = jax.local_device_count(), options(204_800)
# The config describes one device's share.
config = jaxppo.presets.cartpole.replace(total_steps=steps // devices, num_envs=8, devices=1)

with config.build() as task:
    # Along this axis, devices add up their gradients and pool their statistics.
    task = task.replace(learner=task.learner.replace(axis_name="device"))
    state = jax.pmap(task.init, "device")(jax.random.split(jax.random.key(0), devices))
    iterate = jax.pmap(task.iterate, "device")
    for number in range(1, task.iterations + 1):
        state, metrics = iterate(state)
        if number % 20 == 0:
            print(f"iteration {number}: {metrics['episode/count'].sum()} episodes ended")
    agent = task.agent(jax.tree.map(lambda x: x[0], state))

print(f"return: {jaxppo.evaluate(agent, 'CartPole-v1').mean_return:.0f}")
