import functools

import pytest

from jaxppo.lm.rewards import Scorer


def passing_on(function):
    return functools.wraps(function)(lambda a, b, **columns: function(a, b, **columns))


def score(function):
    """The prompt is "1", the completion "2" and the answer "3"."""
    return Scorer(function, ["answer"])(["1"], ["2"], {"answer": ["3"]}).total[0]


def number(*lists):
    return [int("".join(values[0] for values in lists))]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda prompts, completions: number(prompts, completions), 12),
        (lambda completions, prompts, **kw: number(prompts, completions, kw["answer"]), 123),
        (lambda completion, prompt: number(prompt, completion), 12),
        (lambda p, c, /, answer: number(p, c, answer), 123),
        (lambda queries, completions: number(queries, completions), 12),
        (lambda texts, prompts: number(prompts, texts), 12),
        (lambda texts, prompts, **kw: number(prompts, texts), 12),
        (lambda prompts, texts=None: number(prompts, texts), 12),
        (lambda p, c, prompts=None: number(p, c), 12),
        (lambda completions: number(completions), 2),
        (lambda completions, scale="7": number(completions, scale), 27),
        (lambda completions, answer: number(completions, answer), 23),
        (lambda answer, completions, prompts: number(prompts, completions, answer), 123),
        (lambda completions, **kw: number(kw["prompts"], completions, kw["answer"]), 123),
        (lambda *, completions, prompts: number(prompts, completions), 12),
        (lambda **kw: number(kw["prompts"], kw["completions"]), 12),
        (lambda *args, **kw: number(*args), 12),
        (passing_on(lambda completions, prompts: number(prompts, completions)), 12),
        (functools.partial(lambda x, completions, prompts: number(prompts, completions), 0), 12),
    ],
)
def test_arguments_match_by_name_and_else_by_position(function, expected):
    assert score(function) == expected


def test_a_second_parameter_that_may_mean_a_column_is_refused():
    with pytest.raises(TypeError, match=r"asks for 'solution'.*\['answer'\]"):
        score(lambda completions, solution: [0])


@pytest.mark.parametrize(
    "function",
    [
        lambda texts: [0],
        lambda texts, **kw: [0],
        lambda prompts, answer: [0],
        lambda completions, solution, **kw: [0],
    ],
)
def test_a_function_that_would_get_the_wrong_list_is_refused(function):
    with pytest.raises(TypeError, match=r"must take \(prompts, completions.*\['answer'\]"):
        score(function)


def test_a_column_that_the_held_out_prompts_lack_is_not_filled_with_the_prompts():
    with pytest.raises(TypeError, match=r"eval_prompts' columns are \[\].*'answer'"):
        Scorer(lambda completions, answer: [0], ["answer"]).for_columns([], "eval_prompts")
