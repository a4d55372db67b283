from collections.abc import Iterable
from difflib import get_close_matches


class ShardingError(ValueError):
    """A mesh, layout, shape or attribute that a rule cannot accept."""


def suggest(word: str, known: Iterable[str]) -> str:
    options = sorted(known)
    close = get_close_matches(word, options, n=1)
    return f"did you mean {close[0]!r}?" if close else f"known: {', '.join(options) or 'none'}"
