import json
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxppo.dialogue import Domain, Simulator
from jaxppo.dialogue._index import build_index, search
from tests.dialogue.baselines import write_town
from tests.dialogue.referee import meets

GYM = Domain("gym", constraints=("area", "sauna"), requests=("fee",))
GYMS = [
    {"name": "Ünï", "area": "north", "sauna": "yes", "fee": "4"},
    {"name": "b", "area": "south", "sauna": "no"},
]
TRAIN = {"trainID": "T", "departure": "a", "destination": "b", "day": "monday"}
TRAIN |= {"leaveAt": "09:00", "arriveBy": "10:00", "price": "1", "duration": "1"}


def load(folder, content, domain=GYM):
    text = content if isinstance(content, str | bytes) else json.dumps(content)
    path = folder / f"{getattr(domain, 'name', domain)}_db.json"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return Simulator(database=folder, domains=[domain])


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + json.dumps(GYMS, indent=1).replace("\n", "\r\n").encode(),
        json.dumps(GYMS, ensure_ascii=False),
        [{" NAME": " Ünï ", "Area": "north", "sauna": True, "fee": 4.0, "map": [1]}, GYMS[1]],
        *([GYMS[0], GYMS[1] | {"sauna": False, "fee": x}] for x in ("?", "", None, float("nan"))),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content)._records == [GYMS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"name": "a",}]', "not valid JSON.*line 1 column 1[45]"),
        ("[" * 100_000, "nested too deeply"),
        (json.dumps(GYMS).encode("utf-16"), "not UTF-8"),
        ([], "list of records"),
        ({"gyms": GYMS}, "list of records"),
        ([*GYMS, "c"], "record 3 is 'c'"),
        ([*GYMS, {"area": "north"}], "record 3 has no 'name'"),
        ([GYMS[0] | {"area": ["north"]}], r"record 1 \('Ünï'\) has \['north'\] as 'area'"),
        ('[{"name": "a", "area": "x", "area": "y"}]', "record 1 .* 'area' more than once"),
        ([{"name": "a", "aera": "x"}], "no record has a value for 'area'. Did you mean 'aera'"),
        ([GYMS[0] | {"area": i} for i in range(5001)], "'area' has 5,001 values; the limit"),
        ([{"name": "a"}] * 20_001, "20,001 records; the limit is 20,000"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_record(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"gym_db.json.*{message}"):
        load(tmp_path, content)


def test_a_bad_time_names_its_train(tmp_path):
    with pytest.raises(ValueError, match=r"train_db.json: record 2 \('T'\) has '9 pm' as 'leaveAt"):
        load(tmp_path, [TRAIN, TRAIN | {"leaveAt": "9 pm"}], "train")


def test_a_missing_folder_or_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        Simulator(database="nowhere")
    with pytest.raises(FileNotFoundError, match=r"restaurant_db\.json.*out of domains"):
        Simulator(database=tmp_path)
    with pytest.raises(ValueError, match="generated town has no 'gym'"):
        Simulator(domains=[GYM])


def test_both_forms_of_the_taxi_file_give_the_same_cars(tmp_path):
    fleet = {"taxi_colors": ["red", "blue"], "taxi_types": ["van"], "taxi_phone": ["^[0-9]{10}$"]}
    (cars,) = load(tmp_path, fleet, "taxi")._records
    assert [car["car"] for car in cars] == ["red van", "blue van"]
    assert load(tmp_path, [fleet], "taxi")._records == [cars]
    with pytest.raises(ValueError, match=r"taxi_db\.json: record 1 has None as 'taxi_types'"):
        load(tmp_path, {"taxi_colors": ["red"]}, "taxi")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"name": "../gym"}, "part of a file's name"),
        ({"constraints": "area"}, "must be a list"),
        ({"required": ["day"]}, "not one of the constraints"),
        ({"requests": ["fee", "fee"]}, "'fee' twice"),
        ({"booking": {"day": "monday"}}, "must be a list of 1 to 64"),
        ({"booking": {"area": ["x"]}}, "also a constraint"),
        ({"booking_rate": 0.9}, "no effect"),
    ],
)
def test_a_bad_domain_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        GYM.replace(**fields)


def test_values_that_differ_in_case_are_one_value(tmp_path):
    simulator = load(tmp_path, [*GYMS, GYMS[0] | {"area": "North"}])
    assert build_index([GYM], simulator._records).texts[2:4] == ["north", "south"]


def test_searches_agree_with_a_plain_loop(tmp_path):
    """With times on the quarter hours' edges, and arrivals past midnight in both spellings."""
    random = np.random.default_rng(0)
    times = [("23:59", "01:27"), ("23:10", "24:08"), ("5:00", "6:00"), ("23:45", "24:00")]
    times += [
        (f"{h:02}:{m:02}", f"{h + 1:02}:{m:02}") for h in range(6, 23) for m in (0, 1, 14, 15)
    ]
    trains = [
        TRAIN | {"day": str(random.integers(2)), "leaveAt": leaves, "arriveBy": arrives}
        for leaves, arrives in times
    ]
    simulator = load(tmp_path, trains, "train")
    index, texts, _ = build_index(simulator._domains, simulator._records)
    values = index.first_value[0, :5] + random.integers(index.value_count[0, :5], size=(400, 5))
    values = np.where(random.random(values.shape) < 0.4, random.integers(2), values)
    starts = random.integers(len(trains), size=400)
    index = jax.tree.map(jnp.asarray, index)
    found = jax.jit(jax.vmap(lambda *x: search(index, 0, *x)))(values, starts)
    slots = simulator._domains[0].constraints
    for row, start, count, first in zip(values, starts, *jax.device_get(found), strict=True):
        wanted = {slot: texts[x] for slot, x in zip(slots, row, strict=True) if texts[x]}
        matches = [i for i, train in enumerate(trains) if meets(train, wanted)]
        assert count == len(matches)
        assert first == min(matches, key=lambda i: (i - start) % len(trains), default=-1)
    assert 0 < np.mean(found[0] > 0) < 1


def test_the_folder_is_kept_absolute_and_its_content_is_noticed(tmp_path):
    write_town(tmp_path / "db")
    before = Simulator(database="db")
    assert before.database == str(tmp_path.resolve() / "db")
    assert before == Simulator(database=tmp_path / "db")
    path = tmp_path / "db" / "hotel_db.json"
    path.write_text(json.dumps(json.loads(path.read_text())[1:]))
    assert before != Simulator(database="db")


def test_making_the_presets_builds_no_town_and_starts_no_backend():
    code = (
        "import jaxppo; env = jaxppo.presets.dialogue.env; from jax._src import xla_bridge;"
        "print(xla_bridge.backends_are_initialized(), '_records' in vars(env))"
    )
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert printed.stdout.split() == ["False", "False"], printed.stderr
