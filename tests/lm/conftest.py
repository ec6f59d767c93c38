import functools

import pytest
from tiny_models import load, write_model


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """family -> the folder of a tiny language model, made once. Tests must not change it."""
    return functools.cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    """family -> (architecture, params)."""
    return functools.cache(lambda family: load(tiny_folder(family)))


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """One layer, because every run compiles it several times."""
    return write_model(tmp_path_factory.mktemp("policy"), "llama", num_hidden_layers=1)


@pytest.fixture(scope="session")
def judge(tmp_path_factory):
    """A reward model with the policy's vocabulary, so it can be a critic too."""
    folder = tmp_path_factory.mktemp("judge")
    return write_model(folder, "gpt2", labels=["score"], seed=1, n_layer=1)
