import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import pytest
from probes import tiny

from jaxppo import losses, networks, presets
from jaxppo._config.fields import Checked, setting
from jaxppo._config.overrides import changed, changed_by_table, value_at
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
    assert changed_by_table(base, {"network": {"size": 5}, "target-kl": "None"}) == expected


def test_a_table_for_an_encoder_describes_a_new_one():
    table = {"network": {"encoder": {"activation": "relu"}}}
    encoder = changed_by_table(presets.recall, table).network.encoder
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
