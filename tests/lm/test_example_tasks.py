import pytest

from jaxppo.lm import example_tasks
from jaxppo.lm.data import load_prompts


def test_held_out_prompts_and_topics_are_not_trained_on():
    train = load_prompts(example_tasks.FILM_REVIEWS).prompts
    held_out = load_prompts(example_tasks.FILM_REVIEWS_HELD_OUT).prompts
    assert len(held_out) == 32
    assert len({*train, *held_out}) == len(train) + 32

    train = load_prompts(example_tasks.CHAT_REQUESTS).columns["topic"]
    held_out = load_prompts(example_tasks.CHAT_REQUESTS_HELD_OUT).columns["topic"]
    assert len(held_out) == 32
    assert not set(train) & set(held_out)


@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("Cats sleep 12.5 hours a day.\n", 1.0),
        ("Cats sleep a lot. They purr.", 0.5),
        ("Cats sleep a lot and", 0.5),
        ("Cats are " + "very " * 17 + "soft.", 0.75),
        ("Cats are " + "very " * 40, 0.0),
        ("Education is a good thing.", 0.0),
        ("Cats.", 0.0),
    ],
)
def test_one_short_sentence(answer, score):
    assert example_tasks.one_short_sentence(["Tell me about cats."], [answer], ["cat"]) == [score]
