"""The state that all parts of the check share."""

from dataclasses import dataclass, field

from concern.config.compose import ROOT
from concern.config.mistakes import Mistake, Report
from concern.config.nodes import Node
from concern.config.registry import Registry


@dataclass
class CheckContext:
    """What the check of one experiment reads and records.

    Args:
        root: The class that the experiment's top-level keys describe.
        definitions: The resolved definitions, by name.
        used_definitions: The names of the definitions that the check has reached so far.
        allows_incomplete: Whether required arguments may be missing. This is true while the unused
            definitions are checked, since such a definition may only be a `base` for others.
        missing_secrets: The values that need a secret which the environment lacks.
    """

    root: type
    definitions: dict[str, Node]
    registry: Registry
    report: Report
    used_definitions: set[str] = field(default_factory=lambda: {ROOT})
    allows_incomplete: bool = False
    missing_secrets: list[Mistake] = field(default_factory=list)
