"""A tiny world behind the names of ConvLab-2's interface, with the habits that need mending.

The user asks for two of a hotel's four slots, one after the other, and leaves after five turns.
"""

import copy
import json
import random
import types
import zipfile

import numpy as np

SLOTS = "Addr", "Area", "Phone", "Post"
AGENDA = "policy.rule.multiwoz.policy_agenda_multiwoz"
HOTELS = [{"area": area, "stars": str(stars)} for area in ("east", "west") for stars in (2, 3, 4)]


def inform(slot):
    return ["Inform", "Hotel", slot, "x"]


def request(slot):
    return ["Request", "Hotel", slot, "?"]


def slots_in(acts):
    return [act[2] for act in acts]


def default_state():
    return {"user_action": [], "system_action": [], "belief_state": {}, "terminated": False}


class Database:
    searches = 0

    def __init__(self):
        self.dbs = {"hotel": HOTELS}

    def query(self, domain, constraints, soft_contraints=()):
        Database.searches += 1
        tests = [
            (key, x) for key, x in [*constraints, *soft_contraints] if x not in ("", "dontcare")
        ]
        return [
            copy.deepcopy(record) | {"Ref": f"{place:08d}"}
            for place, record in enumerate(self.dbs[domain])
            if all(record[key] == x for key, x in tests)
        ]


class Vector:
    state_dim, da_dim = 2 * len(SLOTS) + 1, len(SLOTS)

    def __init__(self, system_vocabulary, user_vocabulary):
        pass

    def state_vectorize(self, state):
        acts = (self.action_vectorize(state[x]) for x in ("user_action", "system_action"))
        return np.concatenate([*acts, [state["terminated"]]])

    def action_vectorize(self, acts):
        return np.array([slot in slots_in(acts) for slot in SLOTS], float)

    def action_devectorize(self, bits):
        return [inform(slot) for slot, bit in zip(SLOTS, bits, strict=True) if bit == 1]


class Tracker:
    def init_session(self):
        self.state = default_state()

    def update(self, user_acts):
        with vars(MODULES["dst.rule.multiwoz.dst"]).get("open", open)("unknown.log", "a+") as log:
            log.write("a slot")


class User:
    goal_generator = types.SimpleNamespace()
    _normalize_value = staticmethod(str)

    def init_session(self):
        self.wanted = MODULES[AGENDA].random.sample(dict.fromkeys(SLOTS).keys(), 2)
        self.left, self.turns = list(self.wanted), 0
        self.goal = types.SimpleNamespace(task_complete=lambda: not self.left)

    def get_goal(self):
        return self.wanted

    def predict(self, system_acts):
        self.turns += 1
        if self.left[0] in slots_in(system_acts):
            del self.left[0]
        return [request(slot) for slot in self.left[:1]]

    def is_terminated(self):
        return not self.left or self.turns > 5


class Rule:
    def init_session(self):
        pass

    def predict(self, state):
        return [inform(slot) for slot in slots_in(state["user_action"])]


class Evaluator:
    def add_goal(self, goal):
        self.goal, self.told = set(goal), set()

    def add_sys_da(self, acts):
        self.told |= set(slots_in(acts))

    def add_usr_da(self, acts):
        pass

    def inform_F1(self, aggregate=True):
        right, needless = len(self.told & self.goal), len(self.told - self.goal)
        if not aggregate:
            return right, needless, len(self.goal) - right
        return right / max(len(self.told), 1), right / len(self.goal), None

    def task_success(self):
        return int(self.goal <= self.told)

    def book_rate(self):
        return None


def _module(**names):
    module = types.ModuleType("stand-in")
    vars(module).update(names)
    return module


def _rule_policy(character):
    return types.SimpleNamespace(policy={"usr": User, "sys": Rule}[character]())


MODULES = {
    "policy": _module(Policy=type("Policy", (), {})),
    "policy.rule.multiwoz": _module(RulePolicy=_rule_policy),
    AGENDA: _module(random=random, UserPolicyAgendaMultiWoz=User),
    "policy.vector.vector_multiwoz": _module(MultiWozVector=Vector),
    "dst.rule.multiwoz": _module(RuleDST=Tracker),
    "dst.rule.multiwoz.dst": _module(),
    "dst.rule.multiwoz.dst_util": _module(minDistance=max),
    "evaluator.multiwoz_eval": _module(MultiWozEvaluator=Evaluator),
    "util.multiwoz.dbquery": _module(Database=Database),
    "util.multiwoz.state": _module(default_state=default_state),
}


def write_dialogues(root):
    """One for each ordered pair of slots, in the part "val"."""
    MODULES["policy"].__file__ = str(root / "convlab2" / "policy" / "__init__.py")
    logs = {
        f"{first} {second}": {
            "log": [
                {"dialog_act": {f"Hotel-{intent}": [[slot, "x"]]}, "metadata": {}}
                for slot in (first, second)
                for intent in ("Request", "Inform")
            ]
        }
        for first in SLOTS
        for second in SLOTS
        if first != second
    }
    (folder := root / "data" / "multiwoz").mkdir(parents=True)
    with zipfile.ZipFile(folder / "val.json.zip", "w") as archive:
        archive.writestr("val.json", json.dumps(logs))
