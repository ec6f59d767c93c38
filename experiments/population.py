"""Population-based training (Jaderberg et al. 2017) as one program, from `task.iterate`."""

import jax
import jax.numpy as jnp
from common import options

import jaxppo

MEMBERS, ITERATIONS = 8, 8  # Between two selections.
steps, _ = options(131_072)  # For each member.
config = jaxppo.Config(env="CartPole-v1", devices=1)
generations = -(-steps // (8 * config.rollout_steps * ITERATIONS))


def with_rate(state, rate):
    return state.with_coefficients(learning_rate=rate)


def generation(states, key):
    def train(state):
        return jax.lax.scan(lambda state, _: task.iterate(state), state, length=ITERATIONS)

    states, metrics = jax.vmap(train)(states)
    scores = jnp.nanmean(metrics["episode/return"], axis=1)
    # The worst quarter copy the learners of the best, and change their rate.
    ranked, quarter = jnp.argsort(scores), MEMBERS // 4
    parents = jnp.arange(MEMBERS).at[ranked[:quarter]].set(ranked[-quarter:])
    states = states.replace(learner=jax.tree.map(lambda x: x[parents], states.learner))
    change = jax.random.choice(key, jnp.array([0.5, 2.0]), (MEMBERS,))
    rates = states.coefficients["learning_rate"] * jnp.where(
        parents == jnp.arange(MEMBERS), 1, change
    )
    return jax.vmap(with_rate)(states, rates), (scores, rates)


@jax.jit
def evolve(key):
    keys = jax.random.split(key, MEMBERS + generations)
    states = jax.vmap(task.init)(keys[:MEMBERS])
    states = jax.vmap(with_rate)(states, jnp.logspace(-6, -4, MEMBERS))  # All too low.
    return jax.lax.scan(generation, states, keys[MEMBERS:])


with config.build() as task:
    states, (scores, rates) = evolve(jax.random.key(0))
    agent = task.agent(jax.tree.map(lambda x: x[scores[-1].argmax()], states))

for number, (score, rate) in enumerate(zip(scores, rates, strict=True), 1):
    print(
        f"generation {number}: mean return {score.mean():.0f}, median rate {jnp.median(rate):.1e}"
    )
print(f"the best member's return: {jaxppo.evaluate(agent, 'CartPole-v1').mean_return:.0f}")
