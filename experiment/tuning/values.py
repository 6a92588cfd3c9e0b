"""How an override on the command line gives several values: as a list `a,b`, or as a range `log(a,b)`."""

import re

RANGE_KINDS = ("log", "uniform", "int", "logint")
# This matches any value that starts like a range, with a name and a bracket, even if the name is unknown.
RANGE_START = re.compile(r"\s*(?P<name>[A-Za-z_]+)\s*\((?P<rest>.*)", re.DOTALL)
# A token is a whole quoted string, if it starts where a YAML value can start, or else a single character.
TOKEN = re.compile(r"""(?<![^\s,:\[{])(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)


def split_values(text: str) -> list[str]:
    """Return the values in `a,b,c`. A comma inside brackets or quotes is part of a value."""
    values = [""]
    bracket_depth = 0
    for token in TOKEN.findall(text):
        if token in ("[", "{"):
            bracket_depth += 1
        elif token in ("]", "}"):
            bracket_depth -= 1
        if token == "," and bracket_depth <= 0:
            values.append("")
        else:
            values[-1] += token
    return [value.strip() for value in values]
