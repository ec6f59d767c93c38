import collections
import json

import jax
import numpy as np
import pytest

from jaxppo import dialogue
from jaxppo.dialogue import RulePolicy, Simulator
from jaxppo.dialogue._dynamics import BONUS, SUCCESS_BONUS
from tests.dialogue import referee
from tests.dialogue.baselines import Random, trivial_policies, write_town

CLEAN, NOISY = Simulator(), Simulator(error_rate=0.15)


class Sloppy:
    """The rule policy with some acts flipped, which reaches odd states late in a dialogue."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def act(self, observation):
        flips = self.random.random(observation["action_mask"].shape) < 0.03
        return RulePolicy().act(observation) ^ flips


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    return referee.read_raw(write_town(tmp_path_factory.mktemp("town")))


@pytest.fixture(scope="module")
def ruled():
    return dialogue.analyze(RulePolicy())


@pytest.fixture(scope="module")
def ruled_in_noise():
    return dialogue.analyze(RulePolicy(), NOISY)


def returns(report):
    turns, lengths = report._played.turns, report._played.lengths
    return (turns.reward * (np.arange(turns.reward.shape[1]) < lengths[:, None])).sum(1)


def test_the_rule_policy_succeeds_and_noise_hurts_it(ruled, ruled_in_noise):
    assert ruled.success_rate >= 0.95
    assert ruled.inform_precision == 1
    assert 0.5 < ruled_in_noise.success_rate < ruled_in_noise.completion < ruled.completion


def test_trivial_policies_fail():
    reports = dialogue.compare(trivial_policies())
    assert max(report.success_rate for report in reports.values()) < 0.1
    assert reports["silent"].failures == {"lost patience: silence": 1000}
    assert reports["silent"].turns == CLEAN.patience
    assert list(reports["say everything"].failures) == ["lost patience: too many acts"]


@pytest.mark.parametrize(("policy", "simulator"), [(Sloppy(), NOISY), (Random(3), CLEAN)])
def test_plain_python_judges_every_transcript_alike(raw, policy, simulator):
    report = dialogue.analyze(policy, simulator)
    successes, measures = referee.judge(report.dialogues, raw)
    assert successes == [d.success for d in report.dialogues]
    assert 0 < sum(successes) < 1000
    assert measures == pytest.approx({name: getattr(report, name) for name in measures})
    assert all(len(t["system"]) <= 4 >= len(t["user"]) for d in report.dialogues for t in d.turns)


def test_goals_can_be_met_and_first_choices_cannot(ruled, raw):
    goals = [d.goal for d in ruled.dialogues]
    assert {len(goal) for goal in goals} == {1, 2, 3}
    assert len({json.dumps(goal) for goal in goals}) == 1000
    parts = [part for goal in goals[:300] for part in goal]
    fallbacks = [part for part in parts if part["first_choice"]]
    assert 0.05 < len(fallbacks) / len(parts) < 0.3
    for part in parts:
        assert any(referee.meets(record, part["constraints"]) for record in raw[part["domain"]])
        assert not set(part["requests"]) & set(part["constraints"])
    for part in fallbacks:
        assert not any(referee.meets(row, part["first_choice"]) for row in raw[part["domain"]])


def test_training_never_draws_a_test_goal_in_any_order():
    goals = CLEAN._dynamics.goals
    parts = [row.tobytes() for row in np.column_stack(goals.subgoals)]

    def contents(rows):
        return {frozenset(parts[number] for number in row if number >= 0) for row in rows.tolist()}

    assert not contents(goals.training) & contents(goals.test)
    drawn = jax.jit(jax.vmap(lambda key: CLEAN.reset(key)[0].goal))
    assert contents(drawn(jax.random.split(jax.random.key(0), 5000))) <= contents(goals.training)
    assert (NOISY._dynamics.goals.test == goals.test).all()


def test_the_user_answers_corrects_and_falls_back(raw):
    seen = collections.Counter()
    for talk in dialogue.analyze(Sloppy()).dialogues:
        for turn, reply in zip(talk.turns, talk.turns[1:], strict=False):
            goal = next(part for part in talk.goal if part["domain"] == turn["domain"])
            said = {a["slot"]: a["value"] for a in reply["user"] if a["intent"] == "inform"}
            if len(turn["system"]) != 1 or (
                turn is not talk.turns[0] and goal["first_choice"] is None
            ):
                continue
            (act,), first = turn["system"], goal["first_choice"] or goal["constraints"]
            if act["intent"] == "request" and turn is talk.turns[0] and act["slot"] in first:
                assert said[act["slot"]] == first[act["slot"]]
                seen["answer"] += 1
            if act["intent"] == "offer":
                record = raw[goal["domain"]][act["record"]]
                if not referee.meets(record, goal["constraints"]):
                    assert not referee.meets(record, {s: x for s, x in said.items() if x})
                    seen["correction"] += 1
            if act["intent"] == "nooffer":
                assert goal["constraints"].items() - first.items() <= said.items()
                seen["fallback"] += 1
    assert min(seen[kind] for kind in ("answer", "correction", "fallback")) >= 5


def test_acts_are_misheard_at_the_error_rate(ruled, ruled_in_noise):
    def misheard(report):
        turns = [turn for d in report.dialogues for turn in d.turns]
        return np.mean([act not in turn["heard"] for turn in turns for act in turn["user"]])

    assert misheard(ruled) == 0
    assert misheard(ruled_in_noise) == pytest.approx(0.15, abs=0.01)


def test_a_clean_success_earns_each_bonus_once_and_nothing_earns_more(ruled):
    items = [
        sum(1 + bool(part["booking"]) + len(part["requests"]) for part in d.goal)
        for d in ruled.dialogues
    ]
    bonuses = BONUS * np.array(items)
    unannoyed = ~ruled._played.turns.annoyance[:, :1].any(1) & (ruled._played.lengths == 2)
    assert unannoyed.sum() > 10
    assert (returns(ruled) == bonuses + SUCCESS_BONUS - 2)[unannoyed].all()
    for report in (dialogue.analyze(Sloppy(), NOISY), dialogue.analyze(Random(2))):
        ceiling = np.where(report._successes, SUCCESS_BONUS - report._played.lengths, -20)
        assert (returns(report) <= bonuses + ceiling).all()


def test_stalling_or_repeating_earns_less_than_finishing(ruled):
    class Dawdles:
        """Says each of the rule policy's turns twice."""

        last = None

        def act(self, observation):
            action = RulePolicy().act(observation) if self.last is None else self.last
            self.last = action if self.last is None else None
            return action

    slow = dialogue.analyze(Dawdles())
    longer = ruled._successes & (slow._played.lengths > ruled._played.lengths)
    assert longer.sum() > 100
    assert (returns(slow) < returns(ruled))[longer].all()


def test_the_observation_does_not_depend_on_the_goal_and_the_user_leaves_in_time():
    simulator = Simulator(patience=99)
    state, observation = jax.jit(simulator.reset)(jax.random.key(0))
    assert jax.device_get(observation) in simulator.observation_space
    dynamics = simulator._dynamics
    blind = jax.jit(dynamics.observe)(
        state._replace(goal=None, user=None, patience=None, earned=None)
    )
    assert jax.tree.all(jax.tree.map(np.array_equal, blind, observation))

    step, ends = jax.jit(simulator.step), []
    forbidden = 1 - np.asarray(observation["action_mask"])
    for action in [forbidden, *[simulator.encode([])] * 19]:
        state, observation, reward, terminated, *_ = step(state, action, jax.random.key(0))
        ends.append(bool(terminated))
        assert reward == -6  # A turn, and silence: forbidden acts are not said.
    assert ends == [False] * 19 + [True]


def test_acts_can_be_named():
    assert len(set(CLEAN.acts)) == CLEAN.action_space.n
    action = CLEAN.encode([("hotel", "offer"), ("train", "request", "day")])
    named = [CLEAN.acts[bit] for bit in np.flatnonzero(action)]
    assert named == [("hotel", "offer", None), ("train", "request", "day")]
    with pytest.raises(ValueError, match=r"Did you mean.*'hotel', 'inform', 'phone'"):
        CLEAN.encode([("hotel", "inform", "fone")])
