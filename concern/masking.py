"""Taking secrets out of text that is printed or saved: messages, command lines, source lines and errors."""

import json
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from urllib.parse import quote, quote_plus, unquote

from concern.secrets import Span, embedded_secrets, is_placeholder, is_secret, is_secret_variable, joined

MASK = "***"
UNNAMED_VARIABLE = "LABRIG_SECRET"
MIN_MASKED_LENGTH = 6  # A shorter secret, such as `test` or `1234`, may also be an ordinary word or number.
ORDINARY = re.compile(r"[^\W\d]+|[-+\d.e]+|.{0,3}")
# Such a secret is masked only after these: a quote, as Python prints a value, or the name of a secret.
BEFORE_ORDINARY = (
    r"""(?:'|(?i:pass|pw|secret|token|key|\bpin|auth|login|credential)\w*(?: is| was)?[ :="]+)"""
)
MIN_UNMISTAKABLE_LENGTH = 12  # A shorter secret is masked only where it is a whole word.
# This matches `name: value`, `name=value`, `["name"] = value`, `name: str = value` and `${env:NAME,value}`.
ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]+)
        (?:["']?\]?(?::\ *str(?:\ \|\ None)?)?\ *=\ * | ["']\ *:\ * | \ *:\ + | ,(?=[^{},]*\}))
        (?: "(?P<double>(?:\\.|[^"\\\n])*) | '(?P<single>[^'\n]*)
          | (?P<list>\[[^\]\n]*\]?) | (?P<bare>\$\{[^}\n]*\}|[^\s{}](?:(?!,\ |\ \#)[^\n}])*) ))""",
    re.VERBOSE,
)

# These are the secrets that this process has met, each with the name of its environment variable.
variables_by_secret: dict[str, str] = {}
patterns_by_spelling: dict[str, re.Pattern[str]] = {}
public_values: set[str] = set()  # The user has declared that these values are not secrets.


def remember(secret: str, variable: str) -> None:
    """Register a secret, so that it is masked in output from now on. `variable` is its environment variable.

    Its URL-encoded and escaped forms are masked too, as are each of its lines and any password inside it.
    """
    variables_by_secret[secret] = variable
    parts = [secret, *secret.splitlines(), *(secret[slice(*span)] for span in embedded_secrets(secret))]
    for part in map(str.strip, parts):
        encoded = part.encode(errors="replace")
        escaped = (
            quote(encoded),
            quote_plus(encoded),
            unquote(part),
            repr(part)[1:-1],
            json.dumps(part)[1:-1],
        )
        for spelling in (part, *escaped):
            if len(spelling) >= MIN_UNMISTAKABLE_LENGTH:
                patterns_by_spelling[spelling] = re.compile(re.escape(spelling))
            elif len(spelling) >= MIN_MASKED_LENGTH or (part == secret and not ORDINARY.fullmatch(spelling)):
                pattern = rf"(?<![^\W_])(?<!\d\.)(?<!\$\{{){re.escape(spelling)}(?![^\W_])"
                patterns_by_spelling[spelling] = re.compile(pattern)
            elif secret and spelling == secret:
                pattern = rf"{BEFORE_ORDINARY}({re.escape(spelling)})(?![\w/-]|\.\w|':)"
                patterns_by_spelling[spelling] = re.compile(pattern)


def remember_environment() -> None:
    """Register the secrets in environment variables for masking, since any code may read and print them."""
    for name, value in os.environ.items():
        if value not in variables_by_secret and is_secret_variable(name, value):
            remember(value, name)


def remembered_spans(text: str) -> list[Span]:
    """Return the `(start, end)` in `text` of each secret that `remember` has registered."""
    patterns = [pattern for spelling, pattern in list(patterns_by_spelling.items()) if spelling in text]
    return [match.span(match.lastindex or 0) for pattern in patterns for match in pattern.finditer(text)]


def assigned_spans(text: str, only_quoted: bool = False) -> Iterator[Span]:
    """Yield the `(start, end)` of each value that `text` assigns to a secret's name, as in `token: abc`.

    With `only_quoted`, only values in quotes count.
    """
    for match in ASSIGNMENT.finditer(text):
        kind = str(match.lastgroup)
        name, value = match["name"], match[kind]
        if is_placeholder(value) or (only_quoted and kind in ("bare", "list")):
            continue
        if (is_secret_variable if name.isupper() else is_secret)(name, value):
            yield match.span(kind)


def replace_spans(
    text: str, spans: Iterable[Span], replacement: Callable[[str], str] = lambda _: MASK
) -> str:
    """Return `text` with each `(start, end)` span replaced by `replacement(its text)`, by default `***`."""
    for start, end in reversed(joined(list(spans))):
        text = text[:start] + replacement(text[start:end]) + text[end:]
    return text


def mask_remembered(text: str) -> str:
    """Return `text` with `***` instead of each secret that `remember` has registered."""
    return replace_spans(text, remembered_spans(text))


def mask(text: str) -> str:
    """Return a message with `***` instead of each secret that is registered or has a recognisable format."""
    return replace_spans(text, [*remembered_spans(text), *embedded_secrets(text)])


def mask_source(text: str, only_quoted: bool = False) -> str:
    """Return source lines with `***` instead of each secret, including values such as `token: abc`.

    `only_quoted` is for program code, in which a value without quotes is an expression.
    """
    return mask(replace_spans(text, assigned_spans(text, only_quoted)))


def mask_command(words: Iterable[str]) -> list[str]:
    """Return a command line with a placeholder such as `${secret:NAME}` for each secret in it.

    If the result is run again, it reads the secret from the environment, or reports the missing variable.
    """

    def placeholder(secret: str) -> str:
        """Return `${secret:NAME}`, with the name of the secret's environment variable or a default name."""
        return f"${{secret:{variables_by_secret.get(secret, UNNAMED_VARIABLE)}}}"

    def mask_word(word: str) -> str:
        """Return one command-line argument, such as `token=abc`, with placeholders for its secrets."""
        key, equals, value = word.partition("=")
        if equals and value in variables_by_secret and is_secret(key, value):
            return key + equals + placeholder(value)
        suspects = [] if value in public_values else [*embedded_secrets(word), *assigned_spans(word)]
        spans = [span for span in suspects if word[slice(*span)] not in public_values]
        return replace_spans(word, [*spans, *remembered_spans(word)], placeholder)

    masked_words: list[str] = []
    for word in words:  # A script of the user's may take `--token abc`.
        flag = masked_words[-1] if masked_words else ""
        follows_flag = re.fullmatch(r"--[\w-]+", flag) and not word.startswith("--") and is_secret(flag, word)
        masked_words.append(MASK if follows_flag else mask_word(word))
    return masked_words


def mask_error(error: BaseException) -> None:
    """Mask the secrets in the messages of `error`, and of the errors that led to it, in place."""
    errors = [error]
    for member in errors:
        with suppress(AttributeError, TypeError):  # An exception's class may forbid changes.
            if (arguments := mask_texts(member.args)) is not None:
                member.args = tuple(arguments)
            if notes := mask_texts(getattr(member, "__notes__", ())):
                member.__notes__ = notes
            for name in ("filename", "strerror"):
                if texts := mask_texts([getattr(member, name, None)]):
                    setattr(member, name, texts[0])
        related = member.exceptions if isinstance(member, BaseExceptionGroup) else ()
        for earlier in (member.__cause__, member.__context__, *related):
            if earlier is not None and all(earlier is not seen for seen in errors):
                errors.append(earlier)


def mask_texts(values: Iterable[Any]) -> list[Any] | None:
    """Return the values with `***` for the secrets in each string, or None if there are no secrets."""
    originals = list(values)
    masked = [mask(value) if isinstance(value, str) else value for value in originals]
    is_changed = any(isinstance(old, str) and old != new for old, new in zip(originals, masked, strict=True))
    return masked if is_changed else None


def mask_stdio() -> ExitStack:
    """Mask the secrets in all that Python code prints, until the returned context is closed.

    Only the `write` methods of stdout and stderr are replaced, so the log handlers that libraries have
    already made are covered too. Standard output carries results, which may look like anything, so only
    registered secrets are masked there.
    """
    remember_environment()
    stack = ExitStack()
    for stream, mask_text in ((sys.stdout, mask_remembered), (sys.stderr, mask)):
        with suppress(AttributeError):  # The stream may be None, or may take no attributes.
            stream.write = write = MaskedWrite(stream, mask_text)  # type: ignore[method-assign]
            stack.callback(write.remove)
    return stack


class MaskedWrite:
    """A replacement for the `write` method of stdout or stderr, which masks secrets before writing."""

    def __init__(self, stream: Any, mask_text: Callable[[str], str]) -> None:
        """Wrap the `write` method of stdout or stderr. `mask_text` returns a text with its secrets masked."""
        self.stream = stream
        self.write = stream.write  # This is the original method, which receives the masked text.
        self.mask_text = mask_text

    def __call__(self, text: Any) -> int:
        """Write `text` to the stream with its secrets masked, and return the length of the original text."""
        self.write(self.mask_text(text) if isinstance(text, str) else text)
        return len(text)

    def remove(self) -> None:
        """Stop masking secrets, and restore the stream's original `write` unless a library has wrapped it."""
        self.mask_text = str
        if self.stream.write is self:
            self.stream.write = self.write


@contextmanager
def masking_output() -> Iterator[None]:
    """Mask the secrets in what the block prints, and in an error that it raises."""
    with mask_stdio():
        try:
            yield
        except BaseException as error:
            mask_error(error)
            raise
