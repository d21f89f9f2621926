"""Checks a name that a user has typed."""

from collections.abc import Collection
from difflib import get_close_matches

from kvcache import InvalidArgument

_MAX_LISTED = 12  # only the scenarios and the mutants are more


def known(name: str, names: Collection[str], kind: str) -> str:
    if name in names:
        return name
    if len(names) <= _MAX_LISTED:
        advice = f"choose from {', '.join(names)}"
    elif close := get_close_matches(name, list(names), 1):
        advice = f"the closest in `kvfence list` is {close[0]}"
    else:
        advice = "see `kvfence list`"
    raise InvalidArgument(f"no {kind} is called {name!r}; {advice}")
