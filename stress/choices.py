"""The one source of everything that can go more than one way in a run."""

import random
from array import array
from collections import Counter
from collections.abc import Iterable, Mapping


class Choices:
    """Follows `script` while it lasts, then draws from the seed. Option 0 is always the uneventful one."""

    def __init__(self, seed: int, script: Iterable[int] = ()) -> None:
        self.made = array("H")
        self._random = random.Random(seed).random
        self._script = iter(script)

    def choose(self, num_options: int, rarity: float | None = None) -> int:
        """One of the options: evenly, or with `rarity` as the chance of any but the first."""
        choice = next(self._script, None)
        if choice is None:
            draw = self._random()
            if rarity is None:
                choice = int(draw * num_options)
            else:
                choice = 1 + int(draw / rarity * (num_options - 1)) if draw < rarity else 0
        self.made.append(choice)
        return choice


class Faults:
    """Which faults fire, and how many have."""

    def __init__(self, choices: Choices, rates: Mapping[str, float]) -> None:
        self.rates = dict(rates)
        self.counts: Counter[str] = Counter()
        self._choices = choices

    def fires(self, kind: str) -> bool:
        rate = self.rates.get(kind)
        if not rate or not self._choices.choose(2, rate):
            return False
        self.counts[kind] += 1
        return True
