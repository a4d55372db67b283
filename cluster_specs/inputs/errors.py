"""How bad and doubtful input is reported."""

import warnings
from collections.abc import Iterable
from difflib import get_close_matches

MAX_OPTIONS_LISTED = 30


class InputError(ValueError):
    """Input that cannot be used. The message names the source, the field, the cause and the remedy."""


class InputWarning(UserWarning):
    """Input that is used as given, but is probably a mistake."""


def warn(message: str) -> None:
    warnings.warn(message, InputWarning, stacklevel=2)


def did_you_mean(word: str, options: Iterable[str]) -> str:
    """Return a sentence to append to a message, which names the option nearest to `word`, or else all of them."""
    by_folded = {option.lower(): option for option in options}
    if nearest := get_close_matches(str(word)[:100].lower(), by_folded, n=1):
        return f" Did you mean '{by_folded[nearest[0]]}'?"
    listed = list(by_folded.values())
    more = ", ..." if len(listed) > MAX_OPTIONS_LISTED else ""
    return f" Choose from: {', '.join(listed[:MAX_OPTIONS_LISTED])}{more}." if listed else ""


def quoted(value: object) -> str:
    """Show a user's value in a message, shortened and free of control characters."""
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    if isinstance(value, int) and value.bit_length() > 200:
        return "a huge number"
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."
