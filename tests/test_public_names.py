import itertools

from public_names import public_names, recorded_names


def positional(arguments):
    return list(itertools.takewhile(lambda name: name != "*", arguments))


def test_released_names_and_arguments_still_work():
    now = public_names()
    for name, arguments in recorded_names().items():
        assert name in now
        assert set(arguments) - {"*"} <= set(now[name]), name
        assert positional(now[name])[: len(positional(arguments))] == positional(arguments), name


def test_every_public_name_is_recorded():
    assert public_names() == recorded_names(), "Run `python tests/public_names.py`."
