"""The experiment language: read → compose → override → resolve → check → build.

Until the last stage an experiment is a tree of inert nodes, each of which knows its file and line.
"""

from concern.config.configurable import Configurable, State

__all__ = ["Configurable", "State"]
