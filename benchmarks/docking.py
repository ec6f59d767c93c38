"""A small task in Playground's style, whose best policy depends on a mass that it cannot see."""

import jax
import jax.numpy as jnp
import mujoco
from ml_collections import ConfigDict
from mujoco import mjx
from mujoco_playground import MjxEnv, State

CART, EDGE = 1, 0.2
_XML = """
<mujoco>
  <option timestep="0.05"><flag constraint="disable"/></option>
  <worldbody>
    <light pos="0 0 3"/>
    <body><joint name="rail" type="slide" axis="1 0 0"/><geom size="0.1" mass="1"/></body>
  </worldbody>
  <actuator><motor joint="rail" gear="10"/></actuator>
</mujoco>
"""


class Docking(MjxEnv):
    """A cart of 1 kg is paid for being near 0, and falls off the rail 0.2 m beyond."""

    action_size, xml_path = 1, ""
    mj_model = property(lambda self: self._mj_model)
    mjx_model = property(lambda self: self._mjx_model)

    def __init__(self, impl="jax"):
        super().__init__(ConfigDict({"ctrl_dt": 0.05, "sim_dt": 0.05, "episode_length": 100}))
        self._impl, self._mj_model = impl, mujoco.MjModel.from_xml_string(_XML)
        self._mjx_model = mjx.put_model(self._mj_model, impl=impl)

    def reset(self, rng):
        data = mjx.make_data(self.mj_model, impl=self._impl)
        return self._state(data.replace(qpos=jax.random.uniform(rng, (1,), float, -2, -1)))

    def step(self, state, action):
        return self._state(mjx.step(self.mjx_model, state.data.replace(ctrl=action)))

    def _state(self, data):
        place, observation = data.qpos[0], jnp.concatenate([data.qpos, data.qvel])
        reward = jnp.exp(-2 * jnp.abs(place))
        return State(data, observation, reward, (place > EDGE).astype(float), {}, {})


def randomize(model, rng, ranges=((0.5, 2.0), (4.0, 6.0))):
    """A function of Playground's kind, which draws the cart's mass from one of the ranges."""

    @jax.vmap
    def draw(key):
        first, second = jax.random.split(key)
        low, high = jax.random.choice(first, jnp.array(ranges))
        return model.body_mass.at[CART].set(jax.random.uniform(second, (), float, low, high))

    in_axes = jax.tree.map(lambda _: None, model).tree_replace({"body_mass": 0})
    return model.tree_replace({"body_mass": draw(rng)}), in_axes
