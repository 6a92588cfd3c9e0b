"""Errors that are shown as a plain message, unlike bugs, which get a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

LISTED_PROBLEMS = 20


class InputError(Exception):
    """A mistake in the user's input. Commands print it without a traceback and exit with status 2."""


class RunError(Exception):
    """A run cannot go on, as on a full disk. Commands print it without a traceback and exit with status 1."""


def raise_together(heading: str, problems: Sequence[str]) -> None:
    """Raise one InputError for all `problems`, if there are any."""
    if not problems:
        return
    lines = [heading, *problems[:LISTED_PROBLEMS]]
    if len(problems) > LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - LISTED_PROBLEMS} more")
    raise InputError("\n  ".join(lines))


@contextmanager
def naming(file: object) -> Iterator[None]:
    """Make any error inside say which file was being worked on, if there is one."""
    try:
        yield
    except Exception as error:
        if file and str(file) not in str(error):
            if isinstance(error, InputError):
                raise InputError(f"{file}: {error}") from None
            error.add_note(f"while working on {file}")
        raise


def nearest(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` is most likely a misspelling of."""
    folded = {name.casefold(): name for name in names}
    matches = difflib.get_close_matches(word.casefold()[:100], folded, n=1)
    return folded[matches[0]] if matches else None


def suggest(word: str, names: Iterable[str], otherwise: str = "") -> str:
    """Advice for a `word` that is none of `names`: the nearest of them, or else what there is."""
    choices = list(names)
    if match := nearest(word, choices):
        return f"did you mean `{match}`?"
    if otherwise:
        return otherwise
    if not choices:
        return "remove it"
    advice = "choose from " + ", ".join(choices[:LISTED_PROBLEMS])
    if len(choices) > LISTED_PROBLEMS:
        advice += ", …"
    return advice
