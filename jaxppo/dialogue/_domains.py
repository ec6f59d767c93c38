"""The ontology: the description of a domain, and MultiWOZ's five domains."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxppo._config.fields import FRACTION, Checked, refuse_unused, setting
from jaxppo._utils.messages import suggest

_MAX_DOMAINS = 32
_MAX_SLOTS = 16
_MAX_NAME_LENGTH = 40
_MAX_BOOKING_VALUES = 64  # A run stores a longer list as a digest, from which none can be rebuilt.


@dataclasses.dataclass(frozen=True)
class Domain(Checked):
    """One kind of thing that users look for. Its records are in `<name>_db.json`."""

    name: str = setting(dataclasses.MISSING, "What is looked for, such as 'hotel'.")
    constraints: tuple[str, ...] = setting((), "The fields by which users search.")
    requests: tuple[str, ...] = setting((), "The fields that users ask about.")
    booking: Mapping[str, Sequence[str | int]] = setting(
        {}, "The details that a booking needs, each with the values that users choose from."
    )
    booking_rate: float = setting(0.5, "The share of goals that include a booking.", FRACTION)
    identifier: str = setting("name", "The field that names a record in an offer.")
    required: tuple[str, ...] = setting((), "Constraints that every goal has.")
    earliest: tuple[str, ...] = setting((), "Constraints that are met by this time or a later one.")
    latest: tuple[str, ...] = setting((), "Constraints that are met by this time or a sooner one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(rf"\w[\w -]{{0,{_MAX_NAME_LENGTH - 1}}}", self.name):
            raise ValueError(
                f"name is {self.name!r}, but is part of a file's name: use up to "
                f"{_MAX_NAME_LENGTH} letters, digits, spaces, - and _."
            )
        _check_slots("identifier", [self.identifier])
        for field in ("constraints", "requests", "booking"):
            _check_slots(field, list(getattr(self, field)))
        for field in ("required", "earliest", "latest"):
            for slot in getattr(self, field):
                if slot not in self.constraints:
                    raise ValueError(
                        f"{field} has {slot!r}, which is not one of the constraints, "
                        f"{list(self.constraints)}."
                    )
        if both := set(self.earliest) & set(self.latest):
            raise ValueError(f"{min(both)!r} is in both earliest and latest; choose one.")
        if both := set(self.booking) & {*self.constraints, self.identifier}:
            raise ValueError(
                f"{min(both)!r} is in booking, and is also a constraint or the identifier; "
                "rename the booking's detail."
            )
        if not self.booking:
            refuse_unused(self, "booking is empty", "booking_rate")
        if not (self.constraints or self.requests or self.booking):
            raise ValueError(f"The domain {self.name!r} needs constraints, requests or a booking.")
        booking = {slot: _booking_values(slot, values) for slot, values in self.booking.items()}
        object.__setattr__(self, "booking", booking)

    def __hash__(self) -> int:
        return hash((self.name, self.constraints, self.requests))


def _check_slots(field: str, slots: list[Any]) -> None:
    if len(slots) > _MAX_SLOTS:
        raise ValueError(f"{field} has {len(slots)} slots; the limit is {_MAX_SLOTS}.")
    for slot in slots:
        if not (isinstance(slot, str) and slot.strip() and len(slot) <= _MAX_NAME_LENGTH):
            raise ValueError(f"{field} has {slot!r}; use 1 to {_MAX_NAME_LENGTH} characters.")
        if slots.count(slot) > 1:
            raise ValueError(f"{field} has {slot!r} twice.")


def _booking_values(slot: str, values: Any) -> tuple[str, ...]:
    if not (
        isinstance(values, list | tuple | range)
        and 0 < len(values) <= _MAX_BOOKING_VALUES
        and all(isinstance(value, str | int) for value in values)
    ):
        raise ValueError(
            f"booking[{slot!r}] is {values!r:.80}, but must be a list of 1 to "
            f"{_MAX_BOOKING_VALUES} texts or whole numbers."
        )
    return tuple(dict.fromkeys(map(str, values)))


DAYS = ("monday", "tuesday", "wednesday", "thursday", "friday", "saturday", "sunday")
_PEOPLE = range(1, 9)
_TIMES = [f"{hour}:{minute}" for hour in range(10, 22) for minute in ("00", "30")]
_CONTACT = ("address", "phone", "postcode")

MULTIWOZ = {
    domain.name: domain
    for domain in (
        Domain(
            "restaurant",
            constraints=("food", "area", "pricerange"),
            requests=(*_CONTACT, "food", "area", "pricerange"),
            booking={"people": _PEOPLE, "day": DAYS, "time": _TIMES},
        ),
        Domain(
            "hotel",
            constraints=("type", "area", "pricerange", "stars", "parking", "internet"),
            requests=(*_CONTACT, "area", "pricerange", "stars", "parking", "internet"),
            booking={"people": _PEOPLE, "day": DAYS, "nights": range(1, 6)},
        ),
        Domain(
            "attraction",
            constraints=("type", "area"),
            requests=(*_CONTACT, "entrance fee", "type", "area"),
        ),
        Domain(
            "train",
            constraints=("departure", "destination", "day", "leaveAt", "arriveBy"),
            requests=("price", "duration", "leaveAt", "arriveBy"),
            booking={"people": _PEOPLE},
            identifier="trainID",
            required=("departure", "destination", "day"),
            earliest=("leaveAt",),
            latest=("arriveBy",),
        ),
        Domain(
            "taxi",
            requests=("phone",),
            booking={
                "departure": ("the station", "the hospital", "the market", "the library"),
                "destination": ("the airport", "the theatre", "the stadium", "the university"),
                "time": _TIMES,
            },
            booking_rate=1.0,
            identifier="car",
        ),
    )
}


def as_domain(given: Any) -> Domain:
    """Takes a `Domain`, a built-in one's name, or its fields as TOML or a run stores them."""
    if isinstance(given, Domain):
        return given
    if isinstance(given, Mapping):
        fields = {key.replace("-", "_"): value for key, value in given.items() if key != "type"}
        if "name" not in fields:
            raise ValueError(f"domains has an entry with no name: {given!r:.80}.")
        return Domain(**fields)
    if not isinstance(given, str):
        raise ValueError(f"domains has {given!r:.80}; use a name or a dialogue.Domain.")
    if given not in MULTIWOZ:
        raise ValueError(
            f"domains has {given!r}, which is not built in. {suggest(given, MULTIWOZ)} "
            "Describe one of your own with dialogue.Domain."
        )
    return MULTIWOZ[given]


def check_domains(domains: Sequence[Domain]) -> None:
    names = [domain.name for domain in domains]
    if not 0 < len(names) <= _MAX_DOMAINS:
        raise ValueError(f"domains has {len(names)} entries; give 1 to {_MAX_DOMAINS}.")
    for name in names:
        if names.count(name) > 1:
            raise ValueError(f"domains has {name!r} twice.")
