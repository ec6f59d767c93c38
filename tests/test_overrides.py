import collections
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import pytest
from probes import tiny

from jaxppo import Config, Imitation, lm, losses, networks, presets
from jaxppo._config.fields import Checked, setting
from jaxppo._config.overrides import changed, value_at
from jaxppo._tools.sweeps.grid import expand
from jaxppo.cli._flags import parse
from jaxppo.types import Array, Scalar


@dataclasses.dataclass(frozen=True)
class Part(Checked):
    size: int = setting(1, "A size.")


@dataclasses.dataclass(frozen=True)
class Whole(Checked):
    weight: float | Callable[[Array], Scalar] = setting(1.0, "A coefficient.")
    cap: float | Callable[[Array], Scalar] | None = setting(None, "An optional one.")
    parts: Mapping[str, Part] = setting({}, "Parts by name.")
    code: Mapping[str, Callable[..., Any]] = setting({}, "Functions by name.")


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}])
def test_a_grid_reaches_into_a_mapping_of_a_users_dataclasses(options):
    bonus = dataclasses.make_dataclass("Bonus", ["scale", "size"], **options)
    base = Whole(parts={"rnd": bonus(5, 7), "other": Part()})
    points = expand(base, {"parts.rnd.scale": [0.1, 1.0]})
    assert [point.config.parts for point in points] == [
        {"rnd": bonus(scale, 7), "other": Part()} for scale in (0.1, 1.0)
    ]
    assert points[0].values == {"parts.rnd.scale": 0.1}
    assert value_at(base, "parts.rnd.scale") == 5
    for path, message in {"parts.rdn.scale": "mean 'rnd'", "parts.rnd.scal": "'scale'"}.items():
        with pytest.raises(ValueError, match=message):
            changed(base, {path: 1})


def test_a_terms_weight():
    config = changed(tiny(loss_terms={"x": losses.Term(len)}), {"loss_terms.x.weight": 3})
    assert config.loss_terms == {"x": losses.Term(len, 3)}


def test_paths_flags_and_tables_agree():
    base = presets.recall
    expected = base.replace(network=networks.GRU(5, base.network.encoder), target_kl=None)
    assert changed(base, {"network.size": 5, "target_kl": None}) == expected
    assert parse(base, ["--network.size", "5", "--target-kl", "None"], "") == expected
    table = {"preset": "recall", "network": {"size": 5}, "target-kl": "None"}
    assert Config.from_dict(table) == expected


def test_a_table_for_an_encoder_describes_a_new_one():
    table = {"preset": "recall", "network": {"encoder": {"activation": "relu"}}}
    encoder = Config.from_dict(table).network.encoder
    assert encoder == networks.MLP(activation="relu")


def test_a_coefficient_has_a_number_flag_and_a_mapping_of_objects_has_none(capsys):
    base = Whole(parts={"a": Part()})
    assert parse(base, ["--weight", "2", "--cap", "3"], "") == base.replace(weight=2, cap=3)
    assert parse(base.replace(cap=1), ["--cap", "None"], "") == base
    with pytest.raises(SystemExit):
        parse(base, ["--help"], "")
    shown = capsys.readouterr().out
    assert "--weight FLOAT" in shown
    assert "--cap FLOAT|None" in shown
    assert "--parts" not in shown
    assert "--code" not in shown


ENV, MODEL = {"env": "CartPole-v1"}, {"model": "m"}
GRU = networks.GRU(5, networks.MLP((3, 4)))


@pytest.mark.parametrize(
    "table",
    [
        {"network": {"type": "GRU", "size": 5, "encoder": {"hidden": [3, 4]}}},
        {"network.size": 5, "network.encoder.hidden": [3, 4], "network.type": "GRU"},
        {"network": "gru", "network.size": 5, "network.encoder.hidden": [3, 4]},
        {"network.encoder": {"hidden": (3, 4)}, "network": {"type": "GRU", "size": 5}},
        {"network": GRU.replace(size=9), "network.size": 5, "advantage": None, "preset": None},
        {
            "network": collections.UserDict(type="GRU", size=5),
            "network.encoder.hidden": collections.UserList([3, 4]),
        },
    ],
)
def test_from_dict_takes_tables_dotted_keys_and_objects(table):
    assert Config.from_dict(ENV | table) == Config(**ENV, network=GRU)


def test_from_dict_makes_every_config_and_part():
    table = MODEL | {"prompts": ["a"], "reward": {"model": "r"}, "lora.rank": 2, "tools": []}
    assert lm.RLHFConfig.from_dict(table) == lm.RLHFConfig(
        **MODEL, prompts=["a"], reward=lm.RewardModel("r"), lora=lm.LoRA(2)
    )
    table = MODEL | {"data": "d.jsonl", "lora": {}}
    for kind in (lm.SFTConfig, lm.RewardConfig, lm.DPOConfig):
        assert kind.from_dict(table) == kind(**MODEL, data="d.jsonl", lora=lm.LoRA())
    imitation = Config.from_dict(ENV | {"imitation": {"expert": "math:sqrt", "steps": 9}}).imitation
    assert repr(imitation) == repr(Imitation(expert=math.sqrt, steps=9))
    auto = Config.from_dict({"preset": "auto", "env": "Pendulum-v1", "network.hidden": [8]})
    assert (auto.epochs, auto.network) == (10, networks.MLP((8,), "silu", layer_norm=True))


def test_from_dict_reads_what_yaml_and_toml_can_only_give_as_text():
    table = {"learning_rate": "1e-4", "total_steps": "1e6", "loss_terms": {"entropy": "None"}}
    assert Config.from_dict(ENV | table | {"preset": "None", "stage": None}) == Config(
        **ENV, learning_rate=1e-4, total_steps=1_000_000, loss_terms={"entropy": None}
    )
    table = {"prompts": ["a"], "reward": len, "env": "None", "tools": [abs, "math:sqrt"]}
    config = lm.RLHFConfig.from_dict(MODEL | table)
    assert (config.env, config.tools) == (None, (abs, math.sqrt))


def test_from_dict_takes_rewards_as_objects_beside_names():
    mix = {"a": len, "b": lm.Weighted(abs, 2), "c": lm.RewardModel("r")}
    table = MODEL | {"prompts": ["a"], "reward": mix | {"d": "math:sqrt"}}
    assert lm.RLHFConfig.from_dict(table).reward == mix | {"d": math.sqrt}


def test_from_dict_leaves_an_envs_own_containers_as_they_are():
    given = {
        "queue": collections.deque([1], 3),
        "counts": collections.defaultdict(int),
        "space": gymnasium.spaces.Dict({"a": gymnasium.spaces.Discrete(2)}),
    }
    kept = Config.from_dict(ENV | {"env_kwargs": given}).env_kwargs
    assert all(kept[name] is given[name] for name in given)


def test_a_dotted_key_keeps_the_rest_of_a_dict():
    given = {"a.b": (1, 2), "c": {"d": 1}}
    config = Config.from_dict(ENV | {"env_kwargs.c.e": 2, "env_kwargs": given})
    assert config.env_kwargs == {"a.b": (1, 2), "c": {"d": 1, "e": 2}}
    assert given["c"] == {"d": 1}
    for table in ({"loss_terms.floor.weight": 2}, {"loss_terms": {"floor": {"weight": 2}}}):
        assert Config.from_dict({"preset": "convlab"} | table).loss_terms["floor"].weight == 2


@pytest.mark.parametrize(
    ("kind", "table", "message"),
    [
        (Config, ["env"], "takes a dict"),
        (Config, {"gamma": 0.9}, "must set env"),
        (Config, ENV | {"netwrk.size": 1}, "no field 'netwrk'. Did you mean 'network'"),
        (Config, ENV | {"network.hiden": [1]}, "network: MLP has no field 'hiden'"),
        (Config, ENV | {"network": {"hidden": [0]}}, r"network: hidden is \[0\]"),
        (Config, ENV | {"imitation": None, "imitation.steps": 1}, "steps is set, but imitation"),
        (Config, {"preset": "CartPole-v1"}, 'Set preset = "auto"'),
        (Config, {"preset": presets.cartpole}, "preset is a Config, but"),
        (Config, ENV | {"gamma": "high"}, "gamma is 'high'"),
        (Config, ENV | {"num-envs": 4, "num_envs": 4}, "num_envs is set twice"),
        (Config, ENV | {"imitation.expert": "no code"}, "imitation: expert: 'no code' names no"),
        (Config, ENV | {1: 2}, "no field '1'"),
        (lm.SFTConfig, MODEL, "set data too"),
        (lm.SFTConfig, {"preset": "cartpole"}, "Use Config.from_dict"),
        (lm.SFTConfig, MODEL | {"data": "d", "stage": "dpo"}, "Use DPOConfig.from_dict"),
    ],
)
def test_from_dict_names_the_wrong_key(kind, table, message):
    with pytest.raises((ValueError, TypeError), match=message):
        kind.from_dict(table)
