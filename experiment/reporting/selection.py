"""Filtering runs by conditions such as `lr<0.01` or `user=ann`, and resolving the names in them."""

import logging
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from typing import Any

from concern.config.nodes import interpret
from concern.errors import InputError, suggest
from concern.tables import format_score
from experiment.provenance.differences import THEN
from experiment.reporting.cells import setting_text
from experiment.reporting.dates import parse_period
from experiment.reporting.digests import DIGEST_NAMES
from experiment.reporting.runs import FACTS, Run
from experiment.run.metrics import is_number

log = logging.getLogger("labrig")

CONDITION = re.compile(
    r"\s*(?P<key>[^<>=!]+?)\s*(?P<sign><=|>=|!=|==|=|<|>)\s*(?P<value>[^<>=\s].*)", re.DOTALL
)
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
STATUSES = ("running", "finished", "stopped", "pruned", "failed", "killed", "unknown")


@dataclass(frozen=True)
class Key:
    """A property by which runs can be filtered or shown: a piece of metadata, a setting or a score.

    Args:
        kind: `fact` for metadata such as `user` and `status`, or else `setting` or `score`.
        name: The fact's name, the setting's dotted path, or the score's column heading.
    """

    kind: str
    name: str

    def values_in(self, run: Run) -> list[Any]:
        """Return a list of the run's values for this property, which is empty if the run has none.

        Only metadata can have several values, as `user` does if another user resumed the run.
        """
        if self.kind == "fact":
            return run.facts[self.name]
        values = run.settings if self.kind == "setting" else run.scores
        if self.kind == "setting" and self.name not in values:
            values = run.defaults
        return [values[self.name]] if self.name in values else []


def find_key(word: str, runs: Sequence[Run]) -> Key:
    """Return the metadata field, setting or score of these runs that the user's `word` names.

    The end of a name is enough, such as `lr` or `accuracy`. If that matches several settings, it means the
    one that differs among the runs, as it does in the table's headings. Raise an InputError if `word` is
    unknown or ambiguous.
    """
    if word in FACTS:
        return Key("fact", word)
    keys = [Key("setting", path) for path in dict.fromkeys(path for run in runs for path in run.settings)]
    keys += [Key("score", name) for name in dict.fromkeys(name for run in runs for name in run.scores)]
    default_keys = [
        Key("setting", path) for path in dict.fromkeys(path for run in runs for path in run.defaults)
    ]
    matches = keys_named(word, keys) or keys_named(word, default_keys)
    if not matches:
        names = [*FACTS, *(spelling for key in keys for spelling in spellings_of(key))]
        advice = f"give one of {', '.join(FACTS)}, a score, or a setting that a run's config.yaml has"
        raise InputError(f"no run has `{word}`; {suggest(word, names, advice)}")
    if len(matches) > 1 and all(key.kind == "setting" for key in matches):
        differing = [
            key for key in matches if any(key.values_in(run) != key.values_in(runs[0]) for run in runs)
        ]
        matches = differing or matches
    if len(matches) > 1:
        raise InputError(
            f"`{word}` may mean {' or '.join(f'`{key.name}`' for key in matches)}; give one of those"
        )
    return matches[0]


def keys_named(word: str, keys: list[Key]) -> list[Key]:
    """Return the key whose full name is `word`, or else the keys that have it as a short name."""
    return [key for key in keys if word == key.name] or [key for key in keys if word in spellings_of(key)]


def spellings_of(key: Key) -> list[str]:
    """Return the full and the short names by which a user may refer to a setting or a score.

    A setting may be named by any tail of its dotted path. The score `best dev/loss` is also `best loss` and
    `best`.
    """
    if key.kind == "setting":
        parts = key.name.split(".")
        return [".".join(parts[start:]) for start in range(len(parts))]
    metric = key.name.partition("/")[2]
    stage = key.name.partition(" ")[0]
    if stage in ("best", "evaluation"):
        return [key.name, f"{stage} {metric}", stage, key.name.removeprefix("evaluation ")]
    return [key.name, metric]


class Condition:
    """A test such as `lr<0.01`, `status=failed,killed` or `host=gpu*`, which a run passes or fails.

    Args:
        runs: The runs to choose from, among whose settings and scores the key is looked up.
    """

    def __init__(self, text: str, runs: Sequence[Run]) -> None:
        """Read a condition, and raise an InputError if it is malformed or its key is unknown."""
        if not (match := CONDITION.fullmatch(text)):
            raise InputError(
                f"cannot read the condition `{text}`; write KEY=VALUE, or use !=, <, <=, > or >= in quotes, "
                "as in 'lr<0.01'"
            )
        self.key = find_key(match["key"], runs)
        self.sign = match["sign"]
        self.wanted: list[Any] = [match["value"].strip()]
        if self.key == Key("fact", "date"):
            self.wanted = [parse_period(match["value"].strip(), datetime.now())]
        elif self.sign not in ORDERS:
            self.wanted = [value.strip() for value in re.findall(r"\[.*?\](?=,|$)|[^,]+", match["value"])]
        elif not is_number(interpret(self.wanted[0])):
            raise InputError(f"`{text}`: {self.sign} compares numbers, and `{self.wanted[0]}` is not one")
        if self.key == Key("fact", "status"):
            for status in self.wanted:
                if status not in STATUSES:
                    raise InputError(f"`{status}` is no status; {suggest(status, STATUSES)}")

    def holds_for(self, run: Run) -> bool:
        """Return whether a run meets the condition. A run with no value for the key meets only a `!=` one."""
        values = self.key.values_in(run)
        is_match = any(self.matches(value, wanted) for value in values for wanted in self.wanted)
        return not is_match if self.sign == "!=" else is_match

    def matches(self, value: Any, wanted: Any) -> bool:
        """Return whether a run's `value` compares to the user's value `wanted` as the operator requires.

        `!=` is treated as `=` here, and the caller negates the result. For a date, `wanted` is a period
        `(start, end)`. Otherwise it is text, which may be a glob pattern for a string, or the beginning of a
        hash.
        """
        if isinstance(value, datetime):
            start, end = wanted
            by_sign = {"<": value < start, "<=": value < end, ">": value >= end, ">=": value >= start}
            return by_sign.get(
                self.sign, start <= value < end if start < end else value.date() == start.date()
            )
        if is_number(value) and is_number(number := interpret(wanted)):
            if self.key.kind == "score" and float(format_score(value)) == number:
                value = number  # A score equals the number that the table shows for it.
            return ORDERS.get(self.sign, operator.eq)(value, number)
        if self.sign in ORDERS:
            return False
        if self.key.kind == "fact" and self.key.name in ("commit", *DIGEST_NAMES):
            return value.startswith(wanted.lower().rpartition(THEN)[2])
        if isinstance(value, str):
            return value == wanted or fnmatchcase(value, wanted.strip("\"'"))
        if isinstance(value, list):
            return re.sub(r"""[\s"']""", "", wanted) == re.sub(r"""[\s"']""", "", setting_text(value))
        return value is interpret(wanted)


def select_runs(runs: Sequence[Run], texts: Sequence[str]) -> list[Run]:
    """Return the runs that meet all the conditions in `texts`, such as `lr<0.01` and `user=ann`."""
    conditions = [Condition(text, runs) for text in texts]
    for key in dict.fromkeys(condition.key for condition in conditions if condition.key.kind == "setting"):
        if names := [run.name for run in runs if "defaults" not in run.info and not key.values_in(run)]:
            log.warning(
                f"{len(names)} of the runs, such as {names[0]}, do not set `{key.name}`, and are from a "
                "labrig that recorded no defaults; they count as having no value"
            )
    return [run for run in runs if all(condition.holds_for(run) for condition in conditions)]
