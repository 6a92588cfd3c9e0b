"""The experiment language: read → compose → override → resolve → check → build.

Until the check, an experiment is a tree of plain data nodes, each of which knows its file and line. The check
validates them against the constructors' signatures, and returns the plan, a tree of constructor calls.

"DB" in this package is the DBNet authors' project, whose experiment files and components labrig accepts.
"""

from concern.config.configurable import Configurable, State

__all__ = ["Configurable", "State"]
