"""What domain randomisation is worth on masses that training never met. It needs Playground.

python -m benchmarks.randomization
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxppo
from benchmarks import results, sides
from benchmarks.tables import score, table
from jaxppo import rollout
from jaxppo.envs import Brax

# The task, the masses and the budget were chosen on seeds from 100 up.
TRAINED, TESTED = ((0.5, 2.0), (4.0, 6.0)), (1.0, 2.5, 3.0, 3.5, 6.5, 8.0)
SEEDS, EPISODES = (0, 1, 2), 32
CONFIG = jaxppo.presets.cartpole_balance.replace(
    total_steps=204_800, epochs=4, devices=1, quiet=True
)


def measure(seeds=SEEDS):
    """Returns the greedy return of each kind of training, as `[seed][tested mass]`."""
    from benchmarks import docking  # The tables need no Playground.

    task, randomize = docking.Docking(), functools.partial(docking.randomize, ranges=TRAINED)
    envs = {"without": Brax(task), "with": Brax(task, randomization_fn=randomize)}
    returns, play = {}, None
    for name, env in envs.items():
        members = jaxppo.sweep(CONFIG.replace(env=env), {"seed": list(seeds)})
        play = play or jax.jit(
            functools.partial(_play, envs["with"], docking.CART, members[0].agent.policy)
        )
        returns[name] = [np.asarray(play(x.agent.variables)).tolist() for x in members]
    return returns


def _play(env, cart, policy, variables):
    """Plays the same starts with each tested mass, all in one batch."""

    def act(observation, _):
        return policy.act(variables, observation, policy.blank_memory(rows), None, None)[0], None

    rows, key = len(TESTED) * EPISODES, jax.random.key(0)
    envs = jax.tree.map(
        lambda x: jnp.concatenate([x] * len(TESTED)), rollout.reset(env, key, EPISODES)
    )
    masses = envs.state.world["body_mass"]
    masses = masses.at[:, cart].set(jnp.array(TESTED).repeat(EPISODES))
    envs = envs._replace(state=envs.state._replace(world={"body_mass": masses}))
    steps = rollout.scan(env, act, envs, key, env.episode_length)[1]
    in_first_episode = jnp.cumsum(steps.terminated, 1) - steps.terminated == 0
    return steps.reward.sum(1, where=in_first_episode).reshape(len(TESTED), EPISODES).mean(1)


def tables(record):
    ranges = " and ".join(f"{low:g} to {high:g} kg" for low, high in record["trained"])
    names = {"without": "1 kg alone", "with": ranges}
    rows = [
        [names[name], *(", ".join(map(score, seeds)) for seeds in zip(*returns, strict=True))]
        for name, returns in record["returns"].items()
    ]
    yield table(["Trained on", *(f"{x:g} kg" for x in record["tested"])], rows)
    yield (
        f"Each seed's greedy return, of at most 100, over {EPISODES} episodes "
        f"after {record['steps']:,} steps, on {record['machine']['processor']}."
    )


if __name__ == "__main__":
    setting = {"machine": sides.machine(), "trained": TRAINED, "tested": TESTED}
    setting["steps"] = CONFIG.total_steps
    flags = results.parser(__doc__).parse_args()
    results.deliver("randomization", flags, lambda: setting | {"returns": measure()}, tables)
