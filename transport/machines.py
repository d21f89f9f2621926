"""Every transition of a grant, on each side.

A pair that a table leaves out is a late or repeated event, and is ignored.
The tables do no I/O and know no clock. `receiver.py` and `sender.py` feed them events and carry out their actions.
"""

from enum import Enum, StrEnum, auto


class _Key(Enum):
    __hash__ = object.__hash__  # Enum's own is written in Python, and would be most of the cost of a look-up


class Event(_Key):
    # at the receiver
    RETRY = auto()
    DIAL = auto()
    DONE = auto()
    DRAINED = auto()
    FAILED = auto()
    CANCEL = auto()
    DEADLINE = auto()
    PEER_LOST = auto()
    REVOKED = auto()
    LANDED = auto()
    VERIFIED = auto()
    DAMAGED = auto()
    # at the sender
    GRANT = auto()
    ABORT = auto()
    OFFER = auto()
    COMPLETE = auto()
    SEND_ERROR = auto()
    QUIET = auto()  # no write is in flight


class Action(StrEnum):
    """Each is the name of a method of the grant's driver."""

    SEND_GRANT = "send_grant"
    ANSWER_DIAL = "answer_dial"
    SEND_ABORT = "send_abort"
    START_DEADLINE = "start_deadline"
    STOP_ASKING = "stop_asking"
    REVOKE = "revoke"
    AWAIT_LANDING = "await_landing"
    VERIFY = "verify"
    GIVE_UP = "give_up"  # fail the request, which aborts this grant's siblings
    STOP = "stop"  # there is proof that nothing touches the pages on this grant's behalf
    FIND_OFFER = "find_offer"
    START_WRITING = "start_writing"
    AWAIT_QUIET = "await_quiet"
    ANSWER = "answer"


class Receiving(_Key):
    GRANTED = auto()
    LANDING = auto()
    VERIFYING = auto()
    ABORTING = auto()
    REVOKING = auto()  # and still asking for an acknowledgement
    SEVERING = auto()  # revoking, with no acknowledgement to be had
    DISCARDING = auto()  # cancelled after DONE: on a link that cannot revoke, the landing is the only proof to come
    STOPPED = auto()


class Sending(_Key):
    NEW = auto()
    WAITING = auto()
    WRITING = auto()
    DRAINING = auto()
    FAILING = auto()
    DONE = auto()
    DRAINED = auto()
    FAILED = auto()


_R, _S, _E, _A = Receiving, Sending, Event, Action

# STOP follows only DONE, DRAINED or REVOKED. A DEADLINE can do no more than start a revocation.
RECEIVING: dict[tuple[Receiving, Event], tuple[Receiving, list[Action]]] = {
    (_R.GRANTED, _E.RETRY): (_R.GRANTED, [_A.SEND_GRANT]),
    (_R.GRANTED, _E.DIAL): (_R.GRANTED, [_A.ANSWER_DIAL]),
    (_R.GRANTED, _E.DONE): (_R.LANDING, [_A.STOP_ASKING, _A.AWAIT_LANDING]),
    (_R.GRANTED, _E.DRAINED): (_R.STOPPED, [_A.GIVE_UP, _A.STOP]),
    (_R.GRANTED, _E.FAILED): (_R.SEVERING, [_A.GIVE_UP, _A.STOP_ASKING, _A.REVOKE]),
    (_R.GRANTED, _E.PEER_LOST): (_R.SEVERING, [_A.GIVE_UP, _A.STOP_ASKING, _A.REVOKE]),
    (_R.GRANTED, _E.CANCEL): (_R.ABORTING, [_A.SEND_ABORT, _A.START_DEADLINE]),
    (_R.LANDING, _E.LANDED): (_R.VERIFYING, [_A.VERIFY]),
    (_R.LANDING, _E.DAMAGED): (_R.SEVERING, [_A.GIVE_UP, _A.REVOKE]),
    (_R.LANDING, _E.CANCEL): (_R.DISCARDING, [_A.REVOKE]),
    (_R.VERIFYING, _E.VERIFIED): (_R.STOPPED, [_A.STOP]),
    (_R.VERIFYING, _E.DAMAGED): (_R.STOPPED, [_A.GIVE_UP, _A.STOP]),
    (_R.ABORTING, _E.RETRY): (_R.ABORTING, [_A.SEND_ABORT]),
    (_R.ABORTING, _E.DONE): (_R.STOPPED, [_A.STOP]),
    (_R.ABORTING, _E.DRAINED): (_R.STOPPED, [_A.STOP]),
    (_R.ABORTING, _E.DEADLINE): (_R.REVOKING, [_A.REVOKE]),
    (_R.ABORTING, _E.FAILED): (_R.SEVERING, [_A.STOP_ASKING, _A.REVOKE]),
    (_R.ABORTING, _E.PEER_LOST): (_R.SEVERING, [_A.STOP_ASKING, _A.REVOKE]),
    (_R.REVOKING, _E.RETRY): (_R.REVOKING, [_A.SEND_ABORT]),
    (_R.REVOKING, _E.DONE): (_R.STOPPED, [_A.STOP]),
    (_R.REVOKING, _E.DRAINED): (_R.STOPPED, [_A.STOP]),
    (_R.REVOKING, _E.REVOKED): (_R.STOPPED, [_A.STOP]),
    (_R.REVOKING, _E.FAILED): (_R.SEVERING, [_A.STOP_ASKING]),
    (_R.REVOKING, _E.PEER_LOST): (_R.SEVERING, [_A.STOP_ASKING]),
    (_R.SEVERING, _E.REVOKED): (_R.STOPPED, [_A.STOP]),
    (_R.DISCARDING, _E.LANDED): (_R.STOPPED, [_A.STOP]),
    (_R.DISCARDING, _E.REVOKED): (_R.STOPPED, [_A.STOP]),
}

# DRAINED is reached only before the first write or after QUIET, and never after a SEND_ERROR.
SENDING: dict[tuple[Sending, Event], tuple[Sending, list[Action]]] = {
    (_S.NEW, _E.GRANT): (_S.WAITING, [_A.FIND_OFFER]),
    (_S.NEW, _E.ABORT): (_S.DRAINED, [_A.ANSWER, _A.STOP]),
    (_S.WAITING, _E.OFFER): (_S.WRITING, [_A.START_WRITING]),
    (_S.WAITING, _E.ABORT): (_S.DRAINED, [_A.ANSWER, _A.STOP]),
    (_S.WRITING, _E.COMPLETE): (_S.DONE, [_A.ANSWER, _A.STOP]),
    (_S.WRITING, _E.ABORT): (_S.DRAINING, [_A.GIVE_UP, _A.AWAIT_QUIET]),
    (_S.WRITING, _E.SEND_ERROR): (_S.FAILING, [_A.GIVE_UP, _A.ANSWER, _A.AWAIT_QUIET]),
    (_S.DRAINING, _E.QUIET): (_S.DRAINED, [_A.ANSWER, _A.STOP]),
    (_S.DRAINING, _E.SEND_ERROR): (_S.FAILING, [_A.ANSWER]),
    (_S.FAILING, _E.QUIET): (_S.FAILED, [_A.STOP]),
    **{
        (state, event): (state, [_A.ANSWER])
        for state in (_S.DONE, _S.DRAINED, _S.FAILING, _S.FAILED)
        for event in (_E.GRANT, _E.ABORT)
    },
}
