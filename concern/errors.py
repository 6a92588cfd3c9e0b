"""Errors that are shown as a plain message, unlike bugs, which get a traceback."""

import difflib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

LISTED_PROBLEMS = 20


class InputError(Exception):
    """A mistake in the user's input. Commands print it without a traceback and exit with status 2."""


class RunError(Exception):
    """A reason why a run cannot go on, such as a full disk.

    Commands print it without a traceback and exit with status 1.
    """


class WriteError(RunError, OSError):
    """An output could not be written. It is an OSError too, with the `errno` and `strerror` of `cause`."""

    def __init__(self, output: str, cause: OSError) -> None:
        """Wrap the OSError `cause`, which occurred while writing. `output` names the file for the message."""
        OSError.__init__(self, cause.errno, cause.strerror or str(cause), output)

    def __str__(self) -> str:
        """Return a message such as "could not write scores.json: No space left on device"."""
        return f"could not write {self.filename}: {self.strerror}"

    def __reduce__(self) -> tuple[type, tuple[str, OSError]]:
        """Let pickle send the error to another process."""
        return type(self), (self.filename, OSError(self.errno, self.strerror))


class TooLittleMemory(InputError, MemoryError):
    """The experiment's settings need more memory than the machine has.

    It is a MemoryError too, so that a hyperparameter search and the batch-size finder can recognise it as
    running out of memory.
    """


def raise_together(heading: str, problems: Sequence[str]) -> None:
    """Raise one InputError that lists the `problems` under a heading. Do nothing if there are none."""
    if not problems:
        return
    lines = [heading, *problems[:LISTED_PROBLEMS]]
    if len(problems) > LISTED_PROBLEMS:
        lines.append(f"and {len(problems) - LISTED_PROBLEMS} more")
    raise InputError("\n  ".join(lines))


@contextmanager
def naming_file_in_errors(file: object) -> Iterator[None]:
    """Add the name of `file` to any error raised in the block, unless the message already contains it.

    An InputError gets the name before its message, and any other error gets a note. Nothing is added if
    `file` is None or empty.
    """
    try:
        yield
    except Exception as error:
        if file and str(file) not in str(error):
            if isinstance(error, InputError):
                raise InputError(f"{file}: {error}") from None
            error.add_note(f"while working on {file}")
        raise


def nearest(word: str, names: Iterable[str]) -> str | None:
    """Return the name that `word` is most likely a misspelling of, or None if no name is close."""
    by_folded_name = {name.casefold(): name for name in names}
    matches = difflib.get_close_matches(word.casefold()[:100], by_folded_name, n=1)
    return by_folded_name[matches[0]] if matches else None


def suggest(word: str, names: Iterable[str], otherwise: str = "") -> str:
    """Return the advice for an error message about a `word` that is not among the allowed `names`.

    If a name is spelt similarly, the advice is "did you mean …?". If not, it is the text `otherwise`, or a
    list of the names if `otherwise` is empty.
    """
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


class UndeclaredError(InputError):
    """A result depends on a fact that labrig cannot observe and that the user has not declared.

    The message names the key with which to declare the fact.
    """
