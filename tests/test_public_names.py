import pytest
from public_names import broken_promises, public_names, recorded_names


def test_released_names_arguments_and_defaults_still_work():
    assert broken_promises(recorded_names(), public_names()) == []
    assert "learning_rate=0.0003" in recorded_names()["Config"]


@pytest.mark.parametrize(
    ("now", "is_broken"),
    [
        ("a b=1 c=0 * k=2 z=0", False),
        ("a=0 b=1 k=2", False),
        ("a b=2 * k=2", True),
        ("a b * k=2", True),
        ("a * b=1 k=2", True),
        ("a b=1", True),
        ("a b=1 * k=2 z", True),
    ],
)
def test_what_breaks_a_promise(now, is_broken):
    assert broken_promises({"f": ["a", "b=1", "*", "k=2"]}, {"f": now.split()}) == ["f"] * is_broken


def test_every_public_name_is_recorded():
    assert public_names() == recorded_names(), "Run `python tests/public_names.py`."
