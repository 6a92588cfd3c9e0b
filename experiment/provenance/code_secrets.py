"""Taking the secrets out of the user's Python files as a run saves them, and putting them back."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice, product
from pathlib import Path

from concern import masking
from concern.config.secret_values import SecretNames, placeholder
from concern.secrets import Span, embedded_secrets, joined

PLACEHOLDER = re.compile(r"\$\{secret:(LABRIG_CODE_\w+)\}")
TEMPLATE_FIELD = re.compile(r"\{.*\}|%s|%\(")  # A string with one of these is filled in by the program.
MAX_ATTEMPTS = 200  # Each takes about a tenth of a second.
SLOW_PREFIX = "scrypt:"


def code_digest(content: bytes) -> str:
    """Return the digest that a run records for a Python file: its SHA-256, unless it holds a secret.

    The rest of the file is saved, so a quick hash would let anyone try billions of passwords against it.
    """
    return slow_digest(content) if secret_spans(as_text(content)) else hashlib.sha256(content).hexdigest()


@lru_cache
def slow_digest(content: bytes) -> str:
    """Return a file's hash by scrypt, which is made for passwords. Equal files must get equal hashes."""
    key = hashlib.scrypt(content, salt=b"labrig code", n=2**15, r=8, p=1, maxmem=2**26, dklen=32)
    return SLOW_PREFIX + key.hex()


def has_digest(content: bytes, digest: str) -> bool:
    """Return whether `digest`, of either kind that `code_digest` gives, is that of `content`."""
    is_slow = digest.startswith(SLOW_PREFIX)
    return digest == (slow_digest(content) if is_slow else hashlib.sha256(content).hexdigest())


def read_if_unchanged(file: Path, digest: str) -> bytes | None:
    """Return a file's bytes if they have the `digest`, or None if they differ or cannot be read."""
    try:
        content = file.read_bytes()
    except (OSError, ValueError):
        return None
    return content if has_digest(content, digest) else None


def secret_spans(source: str) -> list[Span]:
    """Return the `(start, end)` of each secret that is typed in Python source, and of its copies there."""
    spans = [*masking.assigned_spans(source, only_quoted=True), *embedded_secrets(source)]
    secrets = {source[slice(*span)] for span in spans} | {*masking.variables_by_secret}
    secrets = {secret for secret in secrets - masking.public_values if not TEMPLATE_FIELD.search(secret)}
    spans = [span for span in spans if source[slice(*span)] in secrets]
    for secret in secrets:
        if len(secret) >= masking.MIN_UNMISTAKABLE_LENGTH:
            spans += [match.span() for match in re.finditer(re.escape(secret), source)]
    return joined(spans)


def without_secrets(name: str, content: bytes) -> bytes:
    """Return the `content` of the Python file `name`, with a placeholder in place of each secret.

    The secrets are also masked in messages from now on.
    """
    source, names = as_text(content), SecretNames()

    def hide(secret: str) -> str:
        return placeholder(names.variable_for(secret, ("code", name, str(len(names) + 1))))

    return as_bytes(masking.replace_spans(source, secret_spans(source), hide))


def variables_in(content: bytes) -> list[str]:
    """Return the environment variables that the placeholders in a saved file name, each once."""
    return list(dict.fromkeys(PLACEHOLDER.findall(as_text(content))))


def with_secrets(content: bytes, digest: str, original: Path | None) -> bytes | None:
    """Return a saved Python file with its secrets put back, or None if no attempt has the right `digest`.

    Its secrets are looked for in the environment, and in `original`, today's version of the file.
    """
    attempts = islice(fillings(content, original), MAX_ATTEMPTS)
    return next((attempt for attempt in attempts if has_digest(attempt, digest)), None)


def fillings(content: bytes, original: Path | None) -> Iterator[bytes]:
    """Yield a saved file as it is, and then with each choice of known secrets for its placeholders."""
    yield content
    if not (variables := variables_in(content)):
        return
    secrets: list[str] = []
    with suppress(OSError):
        source = as_text(original.read_bytes()) if original else ""
        secrets += [source[slice(*span)] for span in reversed(secret_spans(source))]
    secrets = list(dict.fromkeys([*secrets, *masking.variables_by_secret]))
    # The placeholders are numbered from the end of the file, so an unchanged order is tried first.
    variables.reverse()
    choices = [
        [os.environ[variable]] if variable in os.environ else secrets[number:] + secrets[:number]
        for number, variable in enumerate(variables)
    ]
    for values in product(*choices):
        source = as_text(content)
        for variable, value in zip(variables, values, strict=True):
            source = source.replace(placeholder(variable), value)
        yield as_bytes(source)


def as_text(content: bytes) -> str:
    return content.decode(errors="surrogateescape")


def as_bytes(source: str) -> bytes:
    return source.encode(errors="surrogateescape")
