"""A preset takes any replacement, and what the user set is still refused where it has no effect."""

import copy
import dataclasses
import pickle
from pathlib import Path

import gymnasium
import optax
import pytest

import jaxppo
from jaxppo import losses, networks, presets
from jaxppo._config.description import describe
from jaxppo._tools.sweeps.grid import expand
from jaxppo.cli._flags import parse
from jaxppo.cli._sources import find_config

SGD, TERM = optax.sgd(0.1), losses.Term(lambda now, batch: now.value)
CRITIC = ["critic_learning_rate", "gae_lambda"]
OF_VALUES = ["value_coef", "value_clip"]
# A change, and those of the presets' fields that it leaves unused.
FOR_ALL = [
    ({"optimizer": SGD}, ["learning_rate", "critic_learning_rate", "desired_kl"]),
    ({"loss_terms": {"policy": TERM}}, ["clip"]),
    ({"loss_terms": {"value": TERM, "entropy": None}}, ["entropy_coef", *OF_VALUES]),
    ({"advantage": lambda rows: (rows.reward, rows.value)}, ["gae_lambda"]),
    ({"eval_every": None, "coordinator": None}, []),
    ({"learning_rate": optax.constant_schedule(0.1)}, ["desired_kl"]),
]
FOR_ENVS = [({"shared_trunk": True}, []), ({"imitation": None}, [])]
FOR_LANGUAGE = [
    ({"algorithm": "grpo", "group_size": 8}, CRITIC),
    ({"algorithm": "rloo", "group_size": 8}, CRITIC),
    ({"eval_prompts": None}, ["eval_samples"]),
    ({"kl_coef": 0, "adaptive_kl_target": None}, []),
]
FOR_STAGES = [({"optimizer": SGD}, ["learning_rate"]), ({"eval_data": None}, [])]


def values(config):
    return {f.name: getattr(config, f.name) for f in dataclasses.fields(config)}


def written_out(config, changes, without=()):
    kept = {name: x for name, x in values(config).items() if name not in without}
    return type(config)(**kept | changes)


@pytest.mark.parametrize("name", presets.NAMES)
def test_only_the_unused_values_go_back_to_their_defaults(name):
    preset = getattr(presets, name)
    before = values(preset)
    with_ppo = FOR_ALL + (FOR_ENVS if isinstance(preset, jaxppo.Config) else FOR_LANGUAGE)
    for changes, unused in FOR_STAGES if hasattr(preset, "data") else with_ppo:
        expected = written_out(preset, changes, unused)
        assert preset.replace(**changes) == expected
        if any(before[field] != getattr(expected, field) for field in unused):
            # All values count as the user's.
            with pytest.raises(ValueError, match=r"no effect|steers"):
                dataclasses.replace(preset, **changes)
        else:
            assert dataclasses.replace(preset, **changes) == expected
        assert expand(preset, {n: [x] for n, x in changes.items()})[0].config == expected
        for field in (x for x in unused if before[x] != getattr(expected, x)):
            own = {field: before[field]}
            with pytest.raises(ValueError, match=f"{field} (.* no effect|steers)"):
                preset.replace(**changes, **own)
            with pytest.raises(ValueError, match=f"{field} (.* no effect|steers)"):
                preset.replace(**own).replace(**changes)
            with pytest.raises(ValueError, match=f"{field} (.* no effect|steers)"):
                expand(preset, {n: [x] for n, x in (changes | own).items()})
    assert values(preset) == before


@pytest.mark.parametrize(
    "copied",
    [
        copy.copy,
        copy.deepcopy,
        lambda x: pickle.loads(pickle.dumps(x)),
        lambda x: x.replace(seed=1),
    ],
)
def test_a_copy_knows_who_set_what(copied):
    assert copied(presets.cartpole).replace(optimizer=SGD).learning_rate == 3e-4
    with pytest.raises(ValueError, match=r"learning_rate is 0\.01"):
        copied(dataclasses.replace(presets.cartpole, learning_rate=0.01)).replace(optimizer=SGD)


def test_the_origin_does_not_show():
    preset, plain = presets.halfcheetah, written_out(presets.halfcheetah, {})
    assert (preset, repr(preset), describe(preset)) == (plain, repr(plain), describe(plain))
    with pytest.raises(ValueError, match="no effect"):
        plain.replace(optimizer=SGD)


def test_a_value_returns_when_it_has_an_effect_again():
    with_sgd = presets.cartpole.replace(optimizer=SGD).replace(seed=0)
    assert with_sgd.replace(optimizer=None) == presets.cartpole
    for replace in (type(with_sgd).replace, dataclasses.replace):
        chosen = replace(with_sgd, optimizer=None, learning_rate=with_sgd.learning_rate)
        assert chosen.learning_rate == 3e-4


def test_a_vector_env_brings_its_own_number():
    envs = gymnasium.make_vec("CartPole-v1", 4)
    assert presets.cartpole.replace(env=envs).num_envs is None
    with pytest.raises(ValueError, match="Leave num_envs out"):
        presets.cartpole.replace(env=envs, num_envs=16)


def test_files_and_flags():
    expected = written_out(presets.sentiment, {"algorithm": "grpo", "group_size": 8}, CRITIC)
    text, flags = 'preset = "sentiment"\nalgorithm = "grpo"\ngroup_size = 8\n', "--group-size 8"
    Path("f.toml").write_text(text)
    grpo = find_config("f.toml")
    assert grpo == parse(presets.sentiment, f"--algorithm grpo {flags}".split(), "") == expected
    assert parse(grpo, ["--algorithm=ppo"], "").gae_lambda == 1
    assert parse(grpo, ["--algorithm=ppo", "--gae_lambda=0.95"], "").gae_lambda == 0.95
    with pytest.raises(ValueError, match=r"gae_lambda is 1\.0"):
        parse(presets.sentiment, f"--algorithm grpo {flags} --gae-lambda 1".split(), "")
    Path("f.toml").write_text(text + "gae_lambda = 1.0")
    with pytest.raises(ValueError, match=r"gae_lambda is 1\.0"):
        find_config("f.toml")


def test_a_part_of_a_preset_takes_any_replacement():
    shown = {"expert": None, "observations": [0], "actions": [0]}
    assert presets.dialogue.imitation.replace(**shown).steps == 50_000
    with pytest.raises(ValueError, match="steps is 9"):
        presets.dialogue.imitation.replace(**shown, steps=9)


def test_what_only_the_env_leaves_unused_is_let_through():
    imitation = presets.dialogue.imitation.replace(expert=lambda x: 1)
    config = presets.halfcheetah.replace(env="CartPole-v1", imitation=imitation, devices=1)
    before = describe(config)
    jaxppo.dry_run(config)
    assert describe(config) == before  # Or it could not resume its own run.
    for own in ({"initial_log_std": -1}, {"imitation": imitation.replace(on_weight=5)}):
        with pytest.raises(ValueError, match="no effect: the actions are Discrete"):
            jaxppo.dry_run(config.replace(**own))


@pytest.mark.filterwarnings("ignore::jaxppo.TrainingWarning")
def test_such_a_run_can_be_loaded():
    small = {"total_steps": 16, "rollout_steps": 2, "epochs": 1, "minibatches": 1, "devices": 1}
    config = presets.halfcheetah.replace(**small, env="CartPole-v1", network=networks.MLP(()))
    result, seen = jaxppo.train(config), [0.0, 0.1, 0.2, 0.3]
    assert jaxppo.load(result.run_dir).value(seen) == result.agent.value(seen) != 0
