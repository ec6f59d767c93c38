import jax
import jax.numpy as jnp

from jaxppo._devices.program_bytes import program_bytes


def test_a_result_is_held_until_its_last_use_or_for_ever():
    def four_steps(x):
        return jnp.exp(jax.lax.cos(jax.lax.sin(jax.lax.neg(x))))

    program = jax.make_jaxpr(four_steps)(jnp.zeros(10)).jaxpr
    assert program_bytes(program) == 2 * 40
    assert program_bytes(program, frees=False) == 4 * 40
    assert program_bytes(program, lambda _: 1) == 2

    nested = jax.make_jaxpr(lambda x: jax.jit(four_steps)(-x))(jnp.zeros(10)).jaxpr
    assert program_bytes(nested) == 40 + 2 * 40
    assert program_bytes(nested, frees=False) == 40 + 4 * 40 + 40
