"""The presets' generated problems."""

import re

import pytest

import jaxppo
from jaxppo import presets
from jaxppo.cli import main
from jaxppo.lm import arithmetic


def numbers(row):
    text = row["prompt"] if isinstance(row["prompt"], str) else row["prompt"][0]["content"]
    return tuple(map(int, re.findall(r"-?\d+", text.splitlines()[-1])))


@pytest.mark.parametrize(
    ("preset", "make", "work"),
    [
        ("arithmetic", arithmetic.differences, lambda a, b: a - b),
        ("calculator", arithmetic.products, lambda a, b: a * b),
    ],
)
def test_answers_are_right_and_training_never_draws_a_held_out_pair(preset, make, work):
    parts = getattr(presets, preset).prompts, make("validation", 512), make("test", 512)
    assert all(row["answer"] == work(*numbers(row)) for part in parts for row in part)
    pairs = [{frozenset(map(abs, numbers(row))) for row in part} for part in parts]
    assert sum(map(len, pairs)) == len(set().union(*pairs))


def test_only_the_last_number_counts():
    texts = ["It is 56,088.", " - 56088", "56088 or 1", "56088.5", "", "560 88"]
    assert arithmetic.exact_answer(texts, [56088] * 6) == [1, 0, 0, 0, 0, 0]


def test_the_calculator_evaluates_no_code():
    assert arithmetic.calculator(" 12*-3") == -36
    with pytest.raises(ValueError, match="two whole numbers"):
        arithmetic.calculator("9**9")


def test_the_command_fine_tunes_first_unless_it_is_given_a_model(monkeypatch):
    trained = []
    monkeypatch.setattr(jaxppo, "train", trained.append)
    assert main(["train", "calculator", "--seed", "1"]) == 0
    assert trained == [presets.calculator_sft, presets.calculator.replace(seed=1)]
    assert main(["train", "calculator", "--model", "mine"]) == 0
    assert trained[2:] == [presets.calculator.replace(model="mine")]
