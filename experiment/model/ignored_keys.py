"""Finding the keys that a pretrained model, tokenizer or configuration, or a DB-style class, has ignored.

`from_pretrained` takes any keyword, so the check of an experiment file cannot find a misspelt one. But a
library cannot use a keyword that its code never mentions.
"""

import inspect
import logging
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from concern.config.mistakes import ConfigError, Mistake
from concern.config.plan import Call
from concern.config.signature import is_configurable, signature_of
from concern.config.wider_types import is_from_library, is_listed
from concern.errors import nearest
from experiment.run.home import run_of_config_file

log = logging.getLogger("labrig")


def refuse_ignored_keys(built: Mapping[Call, Any], unchecked: Collection[str]) -> None:
    """Raise ConfigError if a library ignored a misspelt key, and warn of any other key that it ignored.

    `built` has the object that each constructor call returned. A key that resembles none of the library's may
    be meant for the user's own code. A run's config.yaml gets only a warning, so that the run still opens.
    The keys in `unchecked` are left alone.
    """
    mistakes = []
    for call, instance in built.items():
        is_db_style = is_configurable(call.component)
        if not (is_db_style or (is_from_library(call.component) and is_pretrained(instance))):
            continue
        parameters = signature_of(call.component).parameters
        keys = [
            key for key in call.nodes if not (key in parameters or is_listed((*call.path, key), unchecked))
        ]
        if not keys:
            continue
        parts = [instance, *filter(is_pretrained, vars(instance).values())]
        for key in unmentioned(keys, source_files(call, parts)):
            origin = call.nodes[key].origin
            candidates = parameters if is_db_style else known_keys(call, parts)
            match = nearest(key, set(candidates) - call.arguments.keys())
            fix = f"did you mean `{match}`? If not, list `{key}` under `unchecked`" if match else "remove it"
            mistake = Mistake(origin, (*call.path, key), f"{call.name} makes no use of `{key}`", fix)
            if match and not (origin.source.path and run_of_config_file(origin.source.path)):
                mistakes.append(mistake)
            elif not is_db_style:  # The check has warned of a DB-style class's key already.
                log.warning(str(mistake))
    if mistakes:
        raise ConfigError(mistakes)


def is_pretrained(value: Any) -> bool:
    """Return whether a value is a model, a tokenizer, a processor or a configuration of the hub's kind."""
    return hasattr(type(value), "from_pretrained") and hasattr(value, "__dict__")


def source_files(call: Call, parts: list[Any]) -> list[Path]:
    """Return the files whose code may read the keywords of `call`, which has built the objects `parts`.

    The files beside an object's class count too, since a model's code reads the keys of its configuration.
    """
    definitions = [call.component, *(base for part in parts for base in type(part).__mro__)]
    modules = [sys.modules.get(definition.__module__) for definition in definitions]
    files = [Path(file) for module in modules if (file := getattr(module, "__file__", None))]
    for part in parts:
        if file := getattr(sys.modules.get(type(part).__module__), "__file__", None):
            files += Path(file).parent.glob("*.py")
    return list(dict.fromkeys(files))


def unmentioned(keys: Collection[str], files: list[Path]) -> list[str]:
    """Return the keys that occur as a word in none of the files."""
    remaining = list(keys)
    for file in files:
        if remaining and file.is_file():
            text = file.read_text(errors="replace")
            remaining = [
                key for key in remaining if not (key in text and re.search(rf"\b{re.escape(key)}\b", text))
            ]
    return remaining


def known_keys(call: Call, parts: list[Any]) -> Iterator[str]:
    """Yield the names that a misspelt key may stand for: the parameters and attributes of what was built."""
    yield from inspect.signature(call.component).parameters
    for part in parts:
        yield from inspect.signature(part.from_pretrained).parameters
        yield from getattr(part, "SPECIAL_TOKENS_ATTRIBUTES", ())
        yield from (
            name for name in dir(part) if not (name[0] == "_" or callable(getattr(type(part), name, 0)))
        )
