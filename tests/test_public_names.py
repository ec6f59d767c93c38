import itertools
import pickle

from public_names import public_names, recorded_names

import jaxppo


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


def test_pickles_from_a_release_find_their_classes_and_gain_new_fields():
    homes = {
        "_evaluation\nScores": jaxppo.Scores,
        "_imitation.settings\nImitation": jaxppo.Imitation,
        "_study.results\nSweepResult": jaxppo.SweepResult,
        "lm._config\nRLHFConfig": jaxppo.lm.RLHFConfig,
        "lm._lora\nLoRA": jaxppo.lm.LoRA,
    }
    for old, now in homes.items():
        assert pickle.loads(f"cjaxppo.{old}\n.".encode()) is now
    config = jaxppo.Config(env="CartPole-v1", clip=0.1)
    del vars(config)["methods"], vars(config)["heads"]
    assert pickle.loads(pickle.dumps(config)).replace(seed=0) == jaxppo.Config(
        env="CartPole-v1", clip=0.1
    )
