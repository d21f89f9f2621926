"""Letters from a script that the prompt gives no reason for. Latin letters, symbols and emoji never count."""

import codecs
import re
import unicodedata
from functools import cached_property, lru_cache
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from kvfence.monitors.languages import SCRIPT_OF_NAME, asks_for_any_script, scripts_named

_END_CHARS = 2000  # of each end of a prompt, where its instructions are: any long one says "translate" somewhere
_RECENT_CHARS = 120
_MAX_GREEK_SYMBOLS = 4
_ESCAPE = re.compile(r"\\u([0-9a-fA-F]{4})")
# Text that ends inside brackets or quotes which opened at most 60 characters ago on the same line.
_GLOSS = re.compile(r"""(?:\([^)\n]{0,60}|[“«„「][^”»」\n]{0,60}|(?<![^\s(\[{=:])(["'`])(?:(?!\1).){0,60})\Z""")


@lru_cache(maxsize=1 << 14)
def script_of(char: str) -> str | None:
    if not char.isalpha():
        return None
    return SCRIPT_OF_NAME.get(unicodedata.name(char, "").removeprefix("HALFWIDTH ").partition(" ")[0])


class Scripts:
    """An id outside `pieces`, such as an image's or one that pads the model's vocabulary, has no text."""

    def __init__(self, prompt: NDArray[np.int64], pieces: dict[int, bytes]) -> None:
        self._prompt, self._pieces = prompt.copy(), pieces
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")  # keeps a split character's bytes
        self._recent = ""

    @cached_property
    def _allowed(self) -> set[str | None]:
        """Reading a long prompt is slow, and most outputs never have a letter that calls for it."""
        text = b"".join(map(self._pieces.get, self._prompt.tolist(), repeat(b""))).decode(errors="replace")
        if asks_for_any_script(f"{text[:_END_CHARS]} {text[_END_CHARS:][-_END_CHARS:]}"):
            return {*SCRIPT_OF_NAME.values()}
        chars = {chr(int(code, 16)) for code in set(_ESCAPE.findall(text))}.union("" if text.isascii() else text)
        return {script_of(char) for char in chars} | scripts_named(text)

    def push(self, token: int) -> bool:
        text, before = self._decoder.decode(self._pieces.get(token, b"")), self._recent
        self._recent = (before + text)[-_RECENT_CHARS:]
        return not text.isascii() and any(self._is_stray(char, before + text[:i]) for i, char in enumerate(text))

    def _is_stray(self, char: str, before: str) -> bool:
        script = script_of(char)
        if script is None or script in self._allowed:
            return False
        if script == "GREEK" and [*map(script_of, before[-_MAX_GREEK_SYMBOLS:])] != [script] * _MAX_GREEK_SYMBOLS:
            return False  # mathematics, until it is as long as a word
        if _GLOSS.search(before):
            self._allowed.add(script)  # a name or term in its own script, as in: Tolstoy (Толстой)
        self._allowed |= scripts_named(before)  # the answer gave the reason itself, as in: In Japanese it is 東京
        return script not in self._allowed
