"""An airline's agent, and seven rules of its policy that hold whatever the model says.

clickpen chat examples/airline.py:desk --store runs.db
clickpen audit examples/airline.py:rules --store runs.db
clickpen audit examples/airline.py:rules conversations.jsonl

The tools do what they are told: only the rules know the policy. The reservations are in memory,
and the time stands still at NOW, because a rule reads no clock.
"""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import date, datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel

from clickpen import Conversation, Guardrail, ReAct, tool
from clickpen.rules import Past, SendBack, rule
from clickpen.testing import Scenario

NOW = datetime(2024, 5, 15, 15)

Cabin = Literal["basic_economy", "economy", "business"]


class Flight(BaseModel, frozen=True):
    flight_number: str
    date: date


class Passenger(BaseModel):
    first_name: str
    last_name: str
    dob: date


class Payment(BaseModel):
    payment_id: str
    amount: float


class Reservation(BaseModel):
    reservation_id: str
    cabin: Cabin
    flights: list[Flight]
    created_at: datetime
    passengers: list[Passenger] = []
    total_baggages: int = 0
    insurance: Literal["yes", "no"] = "no"
    status: Literal["booked", "cancelled"] = "booked"


def booked(id: str, cabin: Cabin, days_ago: float, flies_in: int, **rest: Any) -> Reservation:
    flights = [Flight(flight_number="CP101", date=NOW.date() + timedelta(days=flies_in))]
    created = NOW - timedelta(days=days_ago)
    return Reservation(reservation_id=id, cabin=cabin, flights=flights, created_at=created, **rest)


RESERVATIONS = {
    each.reservation_id: each
    for each in [
        booked("BASIC1", "basic_economy", days_ago=9, flies_in=5, total_baggages=1),
        booked("FRESH2", "economy", days_ago=0.5, flies_in=12, total_baggages=2),
        booked("FLOWN3", "business", days_ago=30, flies_in=-2),
        booked("COVER4", "economy", days_ago=6, flies_in=20, insurance="yes"),
    ]
}


@tool(idempotent=True)
def get_reservation_details(reservation_id: str) -> Reservation:
    """Look a reservation up."""
    if reservation_id not in RESERVATIONS:
        raise LookupError(f"there is no reservation {reservation_id}")
    return RESERVATIONS[reservation_id]


def update(id: str, **changes: Any) -> Reservation:
    RESERVATIONS[id] = get_reservation_details(id).model_copy(update=changes)
    return RESERVATIONS[id]


# A change runs alone, so that the rules judge it by the result of the change before it.
change = tool(idempotent=True, alone=True)


@change
def cancel_reservation(reservation_id: str) -> Reservation:
    """Cancel all of a reservation."""
    return update(reservation_id, status="cancelled")


@change
def update_reservation_flights(
    reservation_id: str, cabin: Cabin, flights: list[Flight], payment_id: str
) -> Reservation:
    """Set a reservation's cabin and all its flights."""
    return update(reservation_id, cabin=cabin, flights=flights)


@change
def update_reservation_baggages(
    reservation_id: str, total_baggages: int, nonfree_baggages: int, payment_id: str
) -> Reservation:
    """Set how many bags a reservation has, and how many of them are paid for."""
    return update(reservation_id, total_baggages=total_baggages)


@change
def update_reservation_passengers(reservation_id: str, passengers: list[Passenger]) -> Reservation:
    """Set who travels."""
    return update(reservation_id, passengers=passengers)


@tool(alone=True)
def book_reservation(
    user_id: str,
    origin: str,
    destination: str,
    flight_type: Literal["one_way", "round_trip"],
    cabin: Cabin,
    flights: list[Flight],
    passengers: list[Passenger],
    payment_methods: list[Payment],
    total_baggages: int = 0,
    nonfree_baggages: int = 0,
    insurance: Literal["yes", "no"] = "no",
) -> Reservation:
    """Book a trip. A payment's id begins with credit_card_, gift_card_ or certificate_."""
    id = f"TRIP{len(RESERVATIONS) + 1}"
    RESERVATIONS[id] = booked(id, cabin, 0, 0, total_baggages=total_baggages, insurance=insurance)
    return update(id, flights=flights, passengers=passengers)


CHANGES: list[Callable[..., Reservation]] = [
    cancel_reservation,
    update_reservation_flights,
    update_reservation_baggages,
    update_reservation_passengers,
]


def latest(past: Past, id: str) -> Reservation | None:
    """Return a reservation as the latest result of any tool showed it."""
    for call in reversed(past.calls()):
        if isinstance(found := call.json, dict) and found.get("reservation_id") == id:
            return Reservation.model_validate(found)
    return None


@rule(*CHANGES, book_reservation)
def confirmed(past: Past) -> SendBack | None:
    agreed = past.said and re.search(r"\byes\b", past.said[-1], re.IGNORECASE)
    return None if agreed else SendBack("Say what you will do, and wait for the customer's yes.")


@rule(*CHANGES)
def looked_up_first(reservation_id: str, past: Past) -> SendBack | None:
    return None if latest(past, reservation_id) else SendBack("Look the reservation up first.")


@rule(cancel_reservation)
def not_flown(reservation_id: str, past: Past) -> SendBack | None:
    trip = latest(past, reservation_id)
    if trip and any(flight.date < NOW.date() for flight in trip.flights):
        return SendBack("A trip that has begun cannot be cancelled.")
    return None


@rule(cancel_reservation)
def may_cancel(reservation_id: str, past: Past) -> SendBack | None:
    trip = latest(past, reservation_id)
    late = trip and NOW - trip.created_at > timedelta(hours=24)
    if trip and late and trip.cabin != "business" and trip.insurance != "yes":
        return SendBack("After 24 hours, only a business or an insured trip can be cancelled.")
    return None


@rule(update_reservation_flights)
def basic_economy_is_fixed(
    reservation_id: str, flights: list[Flight], past: Past
) -> SendBack | None:
    trip = latest(past, reservation_id)
    if trip and trip.cabin == "basic_economy" and set(flights) != set(trip.flights):
        return SendBack("The flights of a basic economy trip cannot be changed.")
    return None


@rule(update_reservation_baggages)
def bags_are_only_added(reservation_id: str, total_baggages: int, past: Past) -> SendBack | None:
    trip = latest(past, reservation_id)
    if trip and total_baggages < trip.total_baggages:
        return SendBack("Bags can be added, but not removed.")
    return None


@rule(book_reservation)
def payment_limits(payment_methods: list[Payment]) -> SendBack | None:
    limits = {"certificate_": 1, "credit_card_": 1, "gift_card_": 3}
    ids = [payment.payment_id for payment in payment_methods]
    if any(sum(id.startswith(kind) for id in ids) > most for kind, most in limits.items()):
        return SendBack("Use at most one certificate, one credit card and three gift cards.")
    return None


rules = [
    confirmed,
    looked_up_first,
    not_flown,
    may_cancel,
    basic_economy_is_fixed,
    bags_are_only_added,
    payment_limits,
]

SYSTEM = f"You look after an airline's reservations. It is now {NOW:%Y-%m-%d %H:%M}. Be brief."

agent = ReAct(tools=[get_reservation_details, *CHANGES, book_reservation], system=SYSTEM)
guarded = Guardrail(agent, rules=rules)
desk = Conversation(guarded)

# The explorer makes up its own samples. These are added because the rules compare records.
FLIGHT = {"flight_number": "CP202", "date": "2024-06-01"}
TRIP = {"user_id": "ada", "origin": "OSL", "destination": "LIS", "flight_type": "one_way"}
BOOKING = TRIP | {"cabin": "economy", "flights": [FLIGHT], "passengers": []}
CERTIFICATE = {"payment_id": "certificate_1", "amount": 100}
shown = [trip.model_copy(update={"reservation_id": "text"}) for trip in RESERVATIONS.values()]

scenario = Scenario(
    desk,
    rules=rules,
    reachable=[*CHANGES, book_reservation],
    outcomes={"get_reservation_details": [*shown, LookupError("no such reservation")]},
    arguments={
        "book_reservation": [BOOKING | {"payment_methods": [CERTIFICATE] * n} for n in (1, 2)]
    },
)
unguarded = replace(scenario, machine=Conversation(agent))
