"""Each mutant removes one fence from the production code, for the length of a `with` block."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any
from unittest import mock

from kvcache.planes import Planes
from transport import machines
from transport.machines import Action, Event, Receiving
from transport.receipt import Receipt

FENCED = "fenced"


@dataclass(frozen=True)
class Mutant:
    summary: str
    apply: Callable[[], AbstractContextManager[Any]]


@contextmanager
def _free_without_proof(state: Receiving, event: Event, *first: Action) -> Iterator[None]:
    def free(receipt: Receipt) -> None:
        receipt._window = mock.Mock()  # the real one stays open: on some links, closing it would revoke it
        receipt.stop()

    row = {(state, event): (Receiving.STOPPED, [*first, mock.Mock(value="free")])}
    with mock.patch.dict(machines.RECEIVING, row), mock.patch.object(Receipt, "free", free, create=True):
        yield


def _skip_load_wait(skipped: Callable[[str], bool]) -> AbstractContextManager[Any]:
    wait = Planes._wait_for_load

    def wait_unless_skipped(planes: Planes, plane: int) -> None:
        if not skipped(planes._layout.planes[plane].component.name):
            wait(planes, plane)

    return mock.patch.object(Planes, "_wait_for_load", wait_unless_skipped)


MUTANTS = {
    "free-on-abort": Mutant(
        "Decode frees the pages as it aborts (the reported bug).",
        lambda: _free_without_proof(Receiving.GRANTED, Event.CANCEL, Action.SEND_ABORT),
    ),
    "free-on-timer": Mutant(
        "Decode frees the pages on an acknowledgement, or when a timer runs out.",
        lambda: _free_without_proof(Receiving.ABORTING, Event.DEADLINE),
    ),
    "ack-only": Mutant(
        "Decode frees the pages only on an acknowledgement, and never revokes (the published fix).",
        lambda: mock.patch.object(Receipt, "revoke", lambda receipt: None),
    ),
    "no-layer-wait": Mutant(
        "No kernel waits for its layer's load.",
        lambda: _skip_load_wait(lambda component: True),
    ),
    "no-indexer-wait": Mutant(
        "Attention waits for its load, but the indexer does not (the reported bug).",
        lambda: _skip_load_wait(lambda component: component == "indexer"),
    ),
}


def variant(name: str) -> AbstractContextManager[Any]:
    return nullcontext() if name == FENCED else MUTANTS[name].apply()
