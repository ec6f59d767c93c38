"""A tiny run of each kind, as a release stored it. Every later release must open and resume them.

When the format's version rises, `python tests/stored_runs.py [KIND ...]` adds to `tests/stored/`
the kinds that are now written in it. The older ones stay as they are.
"""

import contextlib
import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import gymnasium
import jax
import numpy as np
import optax
from flax import linen
from stage_runs import tiny_stage
from team_envs import Opposites
from tiny_models import write_model

import jaxppo
from jaxppo import advantages, dialogue, lm, losses, networks
from jaxppo._store import checksums

FOLDER = Path(__file__).parent / "stored"
TEXTS = ["k", "the end", "me"]
GYM = dialogue.Domain("gym", constraints=["area"], requests=["fee"], booking={"people": [1, 2]})
GRID = {"seed": [0, 1], "network": [networks.MLP((4,))], "clip": [0.1]}
SHARED = {"epochs": 1, "minibatches": 2, "devices": 1, "quiet": True, "run_dir": "run"}


class Pixels(gymnasium.Env):
    observation_space = gymnasium.spaces.Dict(
        image=gymnasium.spaces.Box(0, 255, (5, 5, 1), np.uint8), turn=gymnasium.spaces.Discrete(3)
    )
    action_space = gymnasium.spaces.MultiDiscrete([2, 3])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return {"image": self.np_random.integers(255, size=(5, 5, 1), dtype="u1"), "turn": 1}, {}

    def step(self, action):
        return self.reset()[0], float(action.sum()), bool(action[0]), False, {}


class Own(linen.Module):
    @linen.compact
    def __call__(self, x):
        return linen.Dense(4)(x)


@dataclasses.dataclass
class Tracking(jaxppo.Method):
    rate: float = 0.5

    def heads(self):
        return {"guess": networks.Head((2,), on="actor")}

    def init_params(self, key, batch):
        return {"level": np.float32(1)}

    def init_state(self, key, batch):
        return {"seen": 0.0}

    def terms(self):
        return {
            "guess": losses.Term(lambda now, _: now.extras["guess"].sum(-1) * self.params["level"])
        }

    def after_update(self, iteration):
        seen = self.state["seen"] + self.rate
        return iteration.replace(state={"seen": seen}).log(seen=seen)


def change_once(progress):
    if progress.iteration == 1:
        progress.set_coefficient("methods.tracking.rate", 2.0)
        progress.envs.set("gravity", 5.0)
    progress.log(gravity=progress.envs.get("gravity")[0])


def vowels(prompts, completions):
    return [sum(map(text.count, "aeiou")) for text in completions]


class Echo:
    def reset(self, prompt):
        return prompt

    def step(self, reply):
        return "on", reply.count("e"), False


def control(iterations, **fields):
    sizes = {"num_envs": 2, "rollout_steps": 16, "total_steps": 32 * iterations}
    return jaxppo.Config(**SHARED | sizes | {"network": networks.MLP((4,))} | fields)


def language(iterations, **fields):
    write_model("model", "llama", num_hidden_layers=1)
    sizes = {"iterations": iterations, "batch_size": 4, "max_new_tokens": 4}
    return lm.RLHFConfig(
        **SHARED | sizes | fields, model="model", prompts=TEXTS, learning_rate=0.02
    )


def with_database(iterations):
    gyms = [{"name": f"gym {i}", "area": f"zone {i % 3}", "fee": i} for i in range(6)]
    Path("gym_db.json").write_text(json.dumps(gyms))
    return control(iterations, env=dialogue.Simulator(database=".", domains=[GYM]))


def with_judge(iterations):
    judge = lm.RewardModel(write_model("judge", "gpt2", labels=["score"], seed=1, n_layer=1))
    return language(
        iterations,
        reward=judge,
        critic=judge,
        lora=lm.LoRA(2),
        adaptive_kl_target=1,
        eval_prompts=TEXTS,
    )


def from_saved_agent(iterations):
    if not Path("agent").exists():  # The archive has that folder too.
        network = networks.CNN((4,), convolutions=((2, 3, 1),), image_features=3)
        fields = {"network": network, "critic_network": networks.MLP((3,)), "observation_clip": 5}
        jaxppo.train(control(1, env=Pixels, run_dir="first", **fields)).agent.save("agent")
        shutil.rmtree("first")
    return control(iterations, env=Pixels, network=networks.MLP(), init_from="agent")


def stage(kind, iterations, **fields):
    model = write_model("model", "llama", num_hidden_layers=1)
    return tiny_stage(kind, model, batch_size=6, passes=iterations, run_dir="run", **fields)


# Each gives the config for so many iterations, and writes its inputs to the working directory.
KINDS = {
    "compiled": lambda n: control(n, env="CartPole-v1", eval_every=1, eval_episodes=1),
    "recurrent": lambda n: control(n, env="Pendulum-v1", network=networks.LSTM(4, Own())),
    "host": lambda n: control(
        n,
        env=Pixels,
        network=networks.GRU(4, networks.CNN((4,), convolutions=((2, 3, 1),))),
        optimizer=optax.rmsprop(1e-2),
        advantage=advantages.gae_targets(0.9, 0.9),
        loss_terms={"value": losses.ppo_terms(value_clip=1.0)["value"]},
    ),
    "imitation": lambda n: control(
        n,
        env=dialogue.Simulator(domains=["attraction"]),
        imitation=jaxppo.Imitation(expert=dialogue.RulePolicy(), steps=64, epochs=1, kl_coef=0.1),
    ),
    "dialogue": with_database,
    "rlhf": lambda n: language(n, reward=vowels, algorithm="grpo", group_size=2),
    "lora": with_judge,
    "turns": lambda n: language(
        n, env=Echo, group_size=2, redraws=1, stop_strings="a", max_new_tokens=32
    ),
    "sft": lambda n: stage("sft", n),
    "reward": lambda n: stage("reward", n, lora=lm.LoRA(2)),
    "dpo": lambda n: stage("dpo", n),
    "methods": lambda n: control(
        n,
        env="gymnasium:CartPole-v1",
        methods={"tracking": Tracking()},
        desired_kl=0.01,
        callbacks=[change_once],
    ),
    "team": lambda n: control(
        n,
        env=Opposites,
        env_kwargs={"uneven": True, "masked": True},
        central_critic=True,
        stagger_steps=2,
        keep_every=1,
    ),
    "layer_norm": lambda n: control(n, env="Pendulum-v1", network=networks.MLP((4,), "silu", True)),
    "mingru": lambda n: control(n, env="Pendulum-v1", network=networks.MinGRU(4), dtype="bfloat16"),
    "saved": from_saved_agent,
    "sweep": lambda n: control(n, env="Acrobot-v1"),
    "packs": lambda n: control(n, env="Acrobot-v1"),
}


def train(kind, iterations):
    config = KINDS[kind](iterations)
    if kind in ("sweep", "packs"):
        return jaxppo.sweep(config, GRID, folders=kind == "sweep")[1]
    return jaxppo.train(config)


def behaviour(agent):
    """What an agent does with fixed inputs, as numbers."""
    if isinstance(agent, lm.LanguageAgent):
        env = Echo if agent._origin.turns else None
        report = agent.evaluate(TEXTS, temperature=0.0, env=env)
        return [*report.kl.tolist(), *map(ord, "".join(report.completions))]
    if isinstance(agent, lm.RewardAgent):
        return agent.score(TEXTS, TEXTS).tolist()
    if isinstance(agent, jaxppo.Team):
        seen = {"red_0": np.ones(1), "blue_0": np.ones(2)}
        actions = agent.act(seen, action_mask={"red_0": [1, 1, 0]})
        return np.concatenate(list(actions.values()), axis=None).tolist()
    space = agent.observation_space
    ramp = np.linspace(0.25, 1, gymnasium.spaces.flatdim(space))
    observation = gymnasium.spaces.unflatten(space, ramp.round() if space.dtype is None else ramp)
    action, memory = agent.step(observation)
    results = action, memory, agent.value(observation, memory)
    return np.concatenate(jax.tree.leaves(results), axis=None).tolist()


def archive_for(kind, result):
    version = json.loads((result.run_dir / "run.json").read_text())["format_version"]
    return FOLDER / f"format-{version}" / f"{kind}.zip"


def store(result, archive):
    expected = {"folder": str(result.run_dir), "behaviour": behaviour(result.agent)}
    expected["losses"] = result.history["loss/total"].tolist()
    if Path("agent").exists():
        expected["saved"] = behaviour(jaxppo.load("agent"))
    Path("expected.json").write_text(json.dumps(expected))
    if Path("run/packs").exists():  # Its agent has unpacked it.
        shutil.rmtree(result.run_dir)
    # As if the run had come from another machine.
    for record in [*Path().rglob("run.json"), *Path().rglob("commit_success.txt")]:
        record.write_text(record.read_text().replace(str(Path.cwd()), "/elsewhere"))
    for sums in Path().rglob("checksums.json"):
        checksums.write(sums.parent)
    for events in list(Path().rglob("events.out.*")):
        events.rename(events.with_name("events.out.tfevents.0"))
    shutil.make_archive(str(archive.with_suffix("")), "zip")


if __name__ == "__main__":
    for kind in sys.argv[1:] or KINDS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            result = train(kind, 2)
            if not archive_for(kind, result).exists():
                store(result, archive_for(kind, result))
