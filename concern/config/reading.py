"""From a file to nodes."""

import json
from pathlib import Path

from concern.config import limits
from concern.config.json_toml_reader import read_json_or_toml
from concern.config.mistakes import Budget
from concern.config.nodes import Node, Origin, Source
from concern.config.yaml_reader import YamlReader


def open_source(path: Path) -> Source:
    path = path.resolve()
    here = Path.cwd().resolve()
    return Source(str(path.relative_to(here) if path.is_relative_to(here) else path), "", path)


def read(source: Source, budget: Budget) -> Node:
    assert source.path
    report, start = budget.report, Origin(source)
    try:
        with source.path.open("rb") as file:
            raw = file.read(limits.FILE_BYTES + 1)
        if len(raw) > limits.FILE_BYTES:
            problem = f"the file is larger than the limit of {limits.FILE_BYTES >> 20} MiB"
            return report.add(start, (), problem, "keep bulk data in a file of its own")
        # YAML and JSON both allow UTF-16, and this tells it from UTF-8 as their standards do.
        source.text = raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n")
    except OSError as error:
        return report.add(start, (), f"cannot read the file: {error.strerror}", "check its permissions")
    except UnicodeDecodeError as error:
        source.text, before = raw.decode(errors="replace"), raw[: error.start]
        origin = Origin(source, before.count(b"\n") + 1, len(before) - before.rfind(b"\n"))
        return report.add(origin, (), "the file is not UTF-8 text", "save it as UTF-8")
    kind = source.path.suffix.lower().removeprefix(".")
    if kind in ("json", "toml"):
        return read_json_or_toml(source, kind, budget)
    return YamlReader(source, budget).read()
