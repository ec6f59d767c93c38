"""What a run stores of its config, and what counts as a change."""

import dataclasses
import hashlib
import json

from probes import tiny

from jaxppo import losses, networks
from jaxppo._learning.description import describe, differences


def test_a_field_that_is_newer_than_the_run_had_its_default():
    config = tiny(network=networks.GRU(8))
    stored = describe(config)
    del stored["loss_terms"], stored["network"]["encoder"]["activation"]
    assert differences(stored, config) == []
    other = networks.GRU(8, networks.MLP((64,), "relu"))
    (line,) = differences(stored, config.replace(network=other))
    assert line.startswith("network was")


def test_a_field_that_a_class_hides_is_not_stored():
    @dataclasses.dataclass
    class Remote:
        scale: float
        password: str = dataclasses.field(repr=False)

        def __call__(self, evaluation, batch): ...

    stored = describe(tiny(loss_terms={"remote": losses.Term(Remote(2.0, "secret"))}))
    assert stored["loss_terms"]["remote"]["function"] == {"type": "<Remote>", "scale": 2.0}


def test_a_secret_and_a_counter_that_a_class_does_not_hide_block_no_resume():
    @dataclasses.dataclass
    class Remote:
        api_key: str
        calls: int = 0

        def __call__(self, evaluation, batch):
            self.calls += 1

    stored = describe(tiny(loss_terms={"remote": losses.Term(Remote("hunter"))}))
    assert "hunter" not in str(stored)
    assert differences(stored, tiny(loss_terms={"remote": losses.Term(Remote("new", 9))})) == []


def test_a_secret_in_a_table_or_under_any_name_is_not_stored():
    @dataclasses.dataclass
    class Remote:
        address: str
        headers: dict

        def __call__(self, evaluation, batch): ...

    def config(word, accept="json"):
        headers = {"Accept": accept, "X-Api-Key": word, "other": f"Bearer {word}"}
        remote = Remote(f"https://me:{word}@judge.invalid", headers)
        return tiny(loss_terms={"remote": losses.Term(remote)})

    stored = describe(config("hunter"))
    assert "hunter" not in str(stored)
    assert differences(stored, config("new")) == []
    assert differences(stored, config("hunter", "xml"))
    stored["loss_terms"]["remote"]["function"]["headers"]["X-Api-Key"] = "as an older run has it"
    assert differences(stored, config("new")) == []


def test_a_digest_covers_what_is_named_as_a_secret():
    rows = [{"prompt": "Guess the word.", "secret": "apple"}] * 100
    assert describe(rows)["sha256"] == hashlib.sha256(json.dumps(rows).encode()).hexdigest()
