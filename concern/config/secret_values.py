"""Finding the secrets in an experiment, such as passwords, so that a run stores placeholders instead."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from concern.config import syntax
from concern.config.mistakes import Report
from concern.config.nodes import KeyPath, ListNode, MappingNode, Node, Origin, PythonObject, Scalar, Variable
from concern.masking import public_values, remember, replace_spans
from concern.nested import map_leaves
from concern.secrets import (
    Span,
    embedded_secrets,
    is_secret,
    is_secret_variable,
    looks_random,
    names_identifier,
)

NOT_SECRET_KEY = "not_secret"
FOLDER_NAME_PATHS = (("name",), ("tag",))
SECRET_PLACEHOLDER = re.compile(r"\$\{secret:[^{}]*\}")


def placeholder(variable: str) -> str:
    """Return `${secret:VARIABLE}`, which is stored instead of the secret in this environment variable."""
    return f"${{secret:{variable}}}"


def key_of(path: KeyPath) -> str:
    """Return the last key of a config path, skipping list indices: `tokens` for `("data", "tokens", "0")`."""
    return next((key for key in reversed(path) if not key.isdigit()), "")


def secret_spans(text: str, path: KeyPath) -> list[Span]:
    """Return the `(start, end)` of each secret in the config value `text`, whose key path is `path`.

    The whole value is a secret if its key says so. Otherwise secrets are recognised by their format.
    """
    return [(0, len(text))] if is_secret(key_of(path), text) else embedded_secrets(text)


def is_exempt(path: KeyPath, not_secret: Collection[str]) -> bool:
    """Return whether the user's `not_secret` list names the config value at `path`, by key or dotted path."""
    return key_of(path) in not_secret or ".".join(path) in not_secret


class SecretNames(dict[str, str]):
    """Maps each secret that is written literally in an experiment to the name of an environment variable."""

    def variable_for(self, secret: str, path: KeyPath) -> str:
        """Return the name of the environment variable from which later commands read a literal secret.

        A new secret is named after its key path, as in `LABRIG_SPIRALS_TOKEN`, and is masked in all output
        from then on.
        """
        if secret not in self:
            name = re.sub(r"[^A-Z0-9]", "_", "_".join(("LABRIG", *path)).upper())
            while name in self.values():
                name += "_"
            self[secret] = name
            remember(secret, name)
        return self[secret]


class SecretFinder:
    """Finds the secrets in an experiment, and gives each scalar with one a `stored_text` without it.

    Args:
        trees: The experiment's resolved definitions, by the key path at which each starts. The experiment's
            own path is empty.
        report: Receives the warnings and mistakes.
    """

    def __init__(self, trees: Mapping[KeyPath, Node], report: Report) -> None:
        """Collect the scalars of the config `trees`, which `mark_secrets` will search for secrets."""
        self.report = report
        # The experiment comes last, so that a secret is named after its definition and not after a copy.
        roots = sorted(trees, key=lambda path: not path)
        self.scalars = [item for path in roots for item in scalars_in(trees[path], path)]
        self.not_secret = {scalar.text for path, scalar in self.scalars if path[:1] == (NOT_SECRET_KEY,)}
        self.secret_variables: set[str] = set()
        self.names = SecretNames()
        # A secret is also hidden in each copy made by `${…}` or a YAML alias. Copies share their origin.
        self.secrets_by_origin: dict[Origin, list[str]] = {}

    def mark_secrets(self) -> None:
        """Find the config's secrets, mask them in output, and set `stored_text` on scalars that have one."""
        for path, scalar in self.scalars:
            self.secret_variables.update(variable.name for variable in scalar.variables if variable.is_secret)
            if is_exempt(path, self.not_secret):
                public_values.add(scalar.text)
            else:
                self.find_secrets(path, scalar)
        if self.secret_variables or self.names:
            for path, scalar in self.scalars:
                self.mark(path, scalar)

    def find_secrets(self, path: KeyPath, scalar: Scalar) -> None:
        """Record the secrets in one config scalar, whether literal or from environment variables.

        Warn about a literal secret, and about a variable that counts as secret only because it looks random.
        """
        for span in secret_spans(scalar.text, path):
            variables = [variable for variable in scalar.variables if variable.overlaps(span)]
            self.secret_variables.update(variable.name for variable in variables)
            if not variables:
                secret = scalar.text[slice(*span)]
                name = self.names.variable_for(secret, path)
                for origin in (scalar.origin, *scalar.filled_from):
                    self.secrets_by_origin.setdefault(origin, []).append(secret)
                self.warn(path, scalar, name, "write `${secret:NAME}` to take it from the environment")
        for variable in scalar.variables:
            value = scalar.text[slice(*variable.span)]
            if variable.name in self.secret_variables or is_secret_variable(variable.name, value):
                self.secret_variables.add(variable.name)
            elif looks_random(value) and not any(map(names_identifier, (key_of(path), variable.name))):
                self.secret_variables.add(variable.name)
                self.warn(
                    path, scalar, variable.name, f"write `{placeholder(variable.name)}` to confirm that"
                )

    def warn(self, path: KeyPath, scalar: Scalar, variable: str, fix: str) -> None:
        """Warn that a config value is treated as a secret, which later commands will read from `variable`."""
        problem = f"this is taken for a secret, so a run stores `{placeholder(variable)}` in its place"
        self.report.warn(scalar.origin, path, problem, f"{fix}, or add `{NOT_SECRET_KEY}: [{key_of(path)}]`")

    def mark(self, path: KeyPath, scalar: Scalar) -> None:
        """If a config scalar contains known secrets, set its `stored_text` to have placeholders instead.

        A secret in the run's `name` or `tag` is reported as a mistake, since those name the run's folder.
        """
        secrets = [variable for variable in scalar.variables if variable.is_secret]
        if not is_exempt(path, self.not_secret):
            secrets = [variable for variable in scalar.variables if variable.name in self.secret_variables]
            secrets += self.written_secrets(scalar, path)
        secrets = [variable for variable in secrets if variable.span[0] < variable.span[1]]
        if not secrets:
            return
        for variable in secrets:
            if variable.is_set:
                remember(scalar.text[slice(*variable.span)], variable.name)
        scalar.stored_text = with_placeholders(scalar.text, secrets)
        if path in FOLDER_NAME_PATHS:
            problem = "this holds a secret, which would be in the name of the run's folder"
            self.report.add(
                scalar.origin, path, problem, f"remove it, or add `{NOT_SECRET_KEY}: [{path[0]}]`"
            )

    def written_secrets(self, scalar: Scalar, path: KeyPath) -> list[Variable]:
        """Return the literal secrets in a config scalar, each as if it came from an environment variable."""
        text = scalar.text
        spans = [span for span in secret_spans(text, path) if text[slice(*span)] in self.names]
        for origin in (scalar.origin, *scalar.filled_from):
            for secret in self.secrets_by_origin.get(origin, ()):
                if all(text[slice(*span)] != secret for span in spans):
                    spans += [match.span() for match in re.finditer(re.escape(secret), text)]
        return [Variable(self.names[text[slice(*span)]], span) for span in spans]

    def without_secrets(self, node: Node, path: KeyPath) -> Node:
        """Return a copy of an override's unresolved value, with placeholders for the secrets in it."""
        if isinstance(node, ListNode):
            return replace(node, items=[self.without_secrets(item, path) for item in node.items])
        if isinstance(node, MappingNode):
            entries = {
                key: replace(entry, node=self.without_secrets(entry.node, (*path, key)))
                for key, entry in node.entries.items()
            }
            return replace(node, entries=entries)
        if isinstance(node, Scalar) and (secrets := self.written_secrets(node, path)):
            text = with_placeholders(node.text, secrets, escapes=node.literal)
            return Scalar(node.origin, text, quoted=True)
        return node


def scalars_in(node: Node, path: KeyPath) -> Iterator[tuple[KeyPath, Scalar]]:
    """Yield `(key path, scalar)` for each leaf of a config tree, whose root `node` is at `path`.

    Objects that were passed in through the Python API are skipped.
    """
    if isinstance(node, ListNode):
        for index, item in enumerate(node.items):
            yield from scalars_in(item, (*path, str(index)))
    elif isinstance(node, MappingNode):
        for key, entry in node.entries.items():
            yield from scalars_in(entry.node, (*path, key))
    elif isinstance(node, Scalar) and not isinstance(node, PythonObject):
        yield path, node


def with_placeholders(text: str, secrets: list[Variable], escapes: bool = True) -> str:
    """Return a config value as it is stored, with `${secret:NAME}` instead of each of its `secrets`.

    With `escapes`, any other `${…}` in the text is escaped, so that it is read back as plain text.
    """
    stored_text, position = "", 0
    for variable in sorted(secrets, key=lambda variable: (variable.span[0], -variable.span[1])):
        start, end = variable.span
        if start >= position:
            # Escaping the text with a placeholder after it also doubles the dollars before that placeholder.
            before = syntax.escape(text[position:start] + "${}")[:-4] if escapes else text[position:start]
            stored_text += before + placeholder(variable.name)
            position = end
    rest = text[position:]
    return stored_text + (syntax.PLACEHOLDER.sub(r"\1\1\2", rest) if escapes else rest)


def hide_stored_secrets(experiment: Any) -> Any:
    """Return a copy of a loaded config.yaml with placeholders for any secrets that are written out in it.

    The file may have been edited, or written by a release that stored secrets. Those secrets are
    also remembered, so that they are masked in all output.
    """
    if not isinstance(experiment, dict):
        return experiment
    listed_keys = experiment.get(NOT_SECRET_KEY)
    not_secret = listed_keys if isinstance(listed_keys, list) else ()
    names = SecretNames()

    def hide(keys: tuple[Any, ...], value: Any) -> Any:
        """Return the config value at the path `keys`, with a placeholder for each secret in it."""
        if type(value) not in (str, int) or SECRET_PLACEHOLDER.search(text := str(value)):
            return value
        path = tuple(map(str, keys))
        match keys:
            case ("define", int(position), str(), *_):
                path = (str(experiment["define"][position].get("name")), *path[2:])
        if is_exempt(path, not_secret) or not (spans := secret_spans(text, path)):
            return value
        return replace_spans(text, spans, lambda secret: placeholder(names.variable_for(secret, path)))

    return map_leaves(experiment, hide)
