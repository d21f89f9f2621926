"""What holds on every path through the two tables."""

import pytest

from transport.delivery import Delivery
from transport.machines import RECEIVING, SENDING, Action, Event, Receiving, Sending
from transport.receipt import Receipt

TABLES = [
    pytest.param(RECEIVING, Receiving.GRANTED, Receipt, id="receiving"),
    pytest.param(SENDING, Sending.NEW, Delivery, id="sending"),
]


def moves(table, start):
    """Each move that can be reached, with each set of events and actions that can have led up to it."""
    pending, seen = [(start, frozenset())], set()
    while pending:
        if (point := pending.pop()) not in seen:
            seen.add(point)
            state, past = point
            for (before, event), (after, actions) in table.items():
                if before is state:
                    yield past, event, after, actions
                    pending.append((after, past | {event, *actions}))


def stops_without_proof(table):
    return {
        event
        for past, event, _, actions in moves(table, Receiving.GRANTED)
        if Action.STOP in actions and not (past | {event}) & {Event.DONE, Event.DRAINED, Event.REVOKED}
    }


def test_the_receiver_stops_only_on_proof():
    assert stops_without_proof(RECEIVING) == set()


@pytest.mark.parametrize(("state", "event"), [(Receiving.GRANTED, Event.CANCEL), (Receiving.ABORTING, Event.DEADLINE)])
def test_the_search_finds_a_stop_without_proof(state, event):
    assert stops_without_proof({**RECEIVING, (state, event): (Receiving.STOPPED, [Action.STOP])}) == {event}


def test_the_receiver_succeeds_only_with_bytes_that_landed_and_were_verified():
    successes = [
        past | {event}
        for past, event, _, actions in moves(RECEIVING, Receiving.GRANTED)
        if Action.STOP in actions and not (past | {*actions}) & {Event.CANCEL, Action.GIVE_UP}
    ]
    assert successes
    assert all(path >= {Event.DONE, Event.LANDED, Event.VERIFIED} for path in successes)


def test_a_receiver_that_stops_asking_has_its_answer_or_has_started_a_revocation():
    for past, event, _, actions in moves(RECEIVING, Receiving.GRANTED):
        if Action.STOP_ASKING in actions:
            assert event is Event.DONE or Action.REVOKE in past | {*actions}


def test_no_acknowledgement_follows_a_send_error():
    ends = {after for past, _, after, _ in moves(SENDING, Sending.NEW) if Event.SEND_ERROR in past}
    assert ends == {Sending.FAILING, Sending.FAILED}
    assert all((state, Event.SEND_ERROR) in SENDING for state in (Sending.WRITING, Sending.DRAINING))


def test_a_sender_that_has_written_stops_only_when_its_writes_have():
    stops = [(past, event) for past, event, _, actions in moves(SENDING, Sending.NEW) if Action.STOP in actions]
    assert {event for past, event in stops if Action.START_WRITING in past} == {Event.COMPLETE, Event.QUIET}


def test_no_write_starts_after_an_answer():
    starts = [past for past, _, _, actions in moves(SENDING, Sending.NEW) if Action.START_WRITING in actions]
    assert starts == [{Event.GRANT, Action.FIND_OFFER}]


@pytest.mark.parametrize(("table", "start", "driver"), TABLES)
def test_every_state_is_reached_and_leads_to_exactly_one_stop(table, start, driver):
    found = list(moves(table, start))
    assert {after for _, _, after, _ in found} | {start} == set(type(start))
    assert not any(Action.STOP in past and Action.STOP in actions for past, _, _, actions in found)
    for state in {after for past, _, after, actions in found if Action.STOP not in past | {*actions}}:
        assert any(Action.STOP in actions for _, _, _, actions in moves(table, state))
    assert all(callable(getattr(driver, action.value)) for _, _, _, actions in found for action in actions)
