"""Recognising secrets, such as tokens and passwords, by their names and their format."""

import os
import re
from collections.abc import Iterator

Span = tuple[int, int]

# These patterns are matched against the end of a name, in which `_` separates the words.
PASSWORD_NAME = re.compile(
    r"(^|_)((?<!not_)secret|credentials?|auth|authorization|cookie|passphrase)$"
    r"|passw(or)?d$|^pass$|_pwd$"
    r"|(^|_)(api|access|secret|private|account|auth|license|subscription)_?key$"
)
TOKEN_NAME = re.compile(r"(^|_)(api|auth|access)?token$")
VOCABULARY_TOKEN_NAME = re.compile(
    r"(^|_)(bos|eos|eod|eot|sos|pad|padding|unk|unknown|sep|cls|mask|blank|start|end|stop|special"
    r"|delimiter|image|audio|video|prefix|suffix|language|lang)_token$"
)
SECRET_VARIABLE_NAME = re.compile(r"_(pass|pw|pat|key)$")
IDENTIFIER_NAME = re.compile(r"(^|_)(class|name|tag|id|revision|commit|sha|hash|digest|checksum)$")

NO_VALUE = re.compile(
    r"|~|null|none|true|false|yes|no|on|off|0|1|basic|bearer|digest|oauth2?|\*+|\$\{.*\}|\^[\w-]+",
    re.IGNORECASE,
)
VOCABULARY_TOKEN = re.compile(r".{0,3}|[a-z]{4,5}|[-+]?[\d.]{1,9}|\s*[<\[].*[>\]]\s*", re.DOTALL)
MIN_RANDOM_LENGTH = 16
MAX_RANDOM_WORD_LENGTH = 3  # Split at case changes and digits, random text has "words" this short on average.
WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")

# This matches `://user:password@`, but not a port number. A password may contain `@` or `/`, but not both.
URL_LOGIN = re.compile(r"://(?P<user>[^\s/:@]*):(?!\d+[/?#])(?P<password>[^\s/]+|[^\s@]+)@")
SECRET_FORMS = re.compile(
    r"https?://([^\s/:@]+):?@"
    r"|\bBearer +([\w.~+/=-]{8,})"
    r"|\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{30,}|github_pat_\w{30,}|glpat-[\w-]{20,}"
    r"|xox[abps]-[\w-]{20,}|sk-(?=[\w-]*[A-Z0-9])[\w-]{30,}|A[KS]IA[A-Z0-9]{16})\b"
    r"|-----BEGIN [A-Z ]*PRIVATE KEY-----([^-]*(?:-(?!----END)[^-]*)*)"
)
PARAMETER = re.compile(r"[?&;](?P<name>[\w-]+)=(?P<value>[^\s&;#\"']+)")
URL_SECRET_PARAMETER = re.compile(r"(^|_)(sig|signature|pwd)$")


def as_words(name: str) -> str:
    """Return a name in snake case, such as `x_api_key` for `X-ApiKey`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower().strip("_")


def is_secret(name: str, value: str) -> bool:
    """Return whether `value` is a secret, judging by the `name` of its key or variable, such as `api_key`.

    A tokenizer's token (`pad_token`), a value such as `none` or `true`, and an existing path are not secrets.
    """
    words = as_words(name)
    if TOKEN_NAME.search(words):
        if VOCABULARY_TOKEN_NAME.search(words) or VOCABULARY_TOKEN.fullmatch(value):
            return False
    elif not PASSWORD_NAME.search(words):
        return False
    return not (NO_VALUE.fullmatch(value) or is_existing_path(value))


def is_secret_variable(name: str, value: str) -> bool:
    """Return whether an environment variable's value is a secret, judging mainly by the variable's name.

    More names count than for a config key, since `DB_PASS` is a password but `forward_pass` is not.
    """
    if match := SECRET_VARIABLE_NAME.search(as_words(name)):
        is_column_name = match[1] == "key" and re.fullmatch(r"[a-z_.]+\d?", value)
        if not is_column_name:
            return is_secret("password", value)
    return is_secret(name, value)


def is_existing_path(text: str) -> bool:
    """Return whether `text` is the path of an existing file, or of an existing folder if it has a `/`.

    Such a value is not itself a secret, although the file may contain one.
    """
    exists = os.path.exists if "/" in text else os.path.isfile
    return "\0" not in text and exists(os.path.expanduser(text))  # noqa: PTH111 - Path may raise an error.


def names_identifier(name: str) -> bool:
    """Return whether a name, such as `commit` or `run_id`, is that of a random-looking but public value."""
    return bool(IDENTIFIER_NAME.search(as_words(name)))


def looks_random(text: str) -> bool:
    """Return whether `text` may be a secret, since it has a long random-looking part and is not a path."""
    return any(random_spans(text)) and not (text.startswith(("/", "~", ".")) or is_existing_path(text))


def random_spans(text: str) -> Iterator[Span]:
    """Yield the `(start, end)` of each long string of letters and digits in `text` that is not words."""
    for match in re.finditer(rf"[A-Za-z0-9]{{{MIN_RANDOM_LENGTH},}}", text):
        if len(match[0]) <= MAX_RANDOM_WORD_LENGTH * len(WORD.findall(match[0])):
            yield match.span()


def embedded_secrets(text: str) -> list[Span]:
    """Return the `(start, end)` of each secret in `text` with a known format, such as a URL's password."""
    spans = [match.span(match.lastindex or 0) for match in SECRET_FORMS.finditer(text)]
    for login in URL_LOGIN.finditer(text):
        spans.append(login.span("password"))
        if looks_random(login["user"]):
            spans.append(login.span("user"))
    for match in PARAMETER.finditer(text):
        name, value = match["name"], match["value"]
        is_key = name == "key" and looks_random(value)
        if is_key or is_secret(name, value) or URL_SECRET_PARAMETER.search(as_words(name)):
            spans.append(match.span("value"))
    return joined([span for span in spans if not is_placeholder(text[slice(*span)])])


def is_placeholder(text: str) -> bool:
    """Return whether `text` is only a placeholder for a secret, such as `${secret:NAME}` or `***`."""
    return bool(re.fullmatch(r"\$\{[^{},]*\}|\*+", text))


def joined(spans: list[Span]) -> list[Span]:
    """Return `(start, end)` spans sorted, with overlapping spans merged and empty ones dropped."""
    result: list[Span] = []
    for start, end in sorted(spans):
        if result and start < result[-1][1]:
            result[-1] = (result[-1][0], max(end, result[-1][1]))
        elif start < end:
            result.append((start, end))
    return result
