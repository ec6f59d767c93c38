"""Trains each kind of task that has an env."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

import jaxppo
from benchmarks.accelerator import expect, findings
from jaxppo import networks, presets
from jaxppo.envs import Step
from jaxppo.losses import Term


def sized(config, iterations=3, envs_on_card=256, **changes):
    config = config.replace(num_envs=envs_on_card if findings.on_card() else 8, **changes)
    steps = iterations * config.num_envs * config.rollout_steps
    return config.replace(total_steps=steps, devices=1, run_dir="run", quiet=True)


def compiled():
    """With the settings that `auto` chooses for this device."""
    config = presets.auto("CartPole-v1", checkpoint_every=15, devices=1, run_dir="run", quiet=True)
    config = config.replace(total_steps=30 * config.num_envs * config.rollout_steps)
    result = jaxppo.train(config)
    expect.trained(result)
    returns = result.history["episode/return"]
    first, last = returns[0], np.nanmean(returns[-5:])
    findings.check("CartPole's return triples", last > 3 * first, f"{first:.0f} to {last:.0f}")
    expect.resumes([result], lambda: [jaxppo.train(config)])
    events = []
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))
    jaxppo.train(config.replace(seed=1, run_dir="again"))
    findings.at_most("another run compiles nothing", sum("backend_compile" in x for x in events), 0)


def sweep():
    config = sized(presets.cartpole, iterations=2, checkpoint_every=1, rollout_steps=16)
    grid = {"learning_rate": [3e-4, 1e-3], "seed": [0, 1]}
    members = jaxppo.sweep(config, grid)
    expect.trained(*members)
    expect.resumes(members, lambda: jaxppo.sweep(config, grid))


def host():
    """Continuous actions, and worker processes that must leave the card alone."""
    config = jaxppo.Config(env="gymnasium:Pendulum-v1", workers=2)
    expect.trained(jaxppo.train(sized(config, envs_on_card=16)))


def recurrent():
    expect.trained(jaxppo.train(sized(presets.recall)))


def images():
    screen = Screen(84 if findings.on_card() else 8)
    config = jaxppo.Config(env=screen, network=networks.CNN(), rollout_steps=16, shared_trunk=True)
    expect.trained(jaxppo.train(sized(config, envs_on_card=64)))


def method():
    """A head, a state, a second phase, an adaptive rate and a callback that changes the env."""

    def shorten(progress):
        progress.envs.set("max_steps", 100 + progress.iteration)

    config = sized(presets.pendulum, iterations=4, checkpoint_every=2, epochs=2, desired_kl=0.01)
    config = config.replace(methods={"phase": SecondPhase()}, callbacks=[shorten])
    result = jaxppo.train(config)
    expect.trained(result)
    steps = np.nan_to_num(result.history["phase/gradient_steps"]).tolist()
    findings.check("the second phase runs every other time", steps == [0, 8, 0, 8], str(steps))
    expect.resumes([result], lambda: [jaxppo.train(config)])


class SecondPhase(jaxppo.Method):
    def heads(self):
        return {"auxiliary": networks.Head(on="actor")}

    def init_state(self, key, batch):
        return 0

    def after_update(self, iteration):
        terms = {
            "auxiliary": Term(
                lambda now, batch: (now.extras["auxiliary"] - batch.value_target) ** 2
            )
        }
        iteration = iteration.replace(state=1 - self.state)
        return iteration.when(self.state == 1, lambda it: it.descend(it.batch, terms, epochs=1))


def dialogue_after_imitation():
    imitation = presets.dialogue.imitation.replace(steps=1024, epochs=20)
    result = jaxppo.train(sized(presets.dialogue, imitation=imitation, critic_warmup=1))
    expect.trained(result)
    loss, chance = result.history["imitation/loss"][0], result.agent.action_space.n * np.log(2)
    findings.at_most("imitation's loss is under half that of chance", loss, round(chance / 2))


@dataclasses.dataclass(frozen=True)
class Screen:
    """Four frames of noise, as Atari's are stacked. The reward is for naming the brighter frame."""

    side: int
    action_space = spaces.Discrete(4)

    @property
    def observation_space(self):
        return spaces.Box(0, 255, (self.side, self.side, 4), np.uint8)

    def reset(self, key):
        bright = jax.random.randint(key, (), 0, 4)
        noise = jax.random.bits(jax.random.fold_in(key, 1), self.observation_space.shape, jnp.uint8)
        return bright, jnp.where(jnp.arange(4) == bright, noise, noise // 2)

    def step(self, state, action, key):
        blank = jnp.zeros(self.observation_space.shape, jnp.uint8)
        return Step(state, blank, action == state, True, False)
