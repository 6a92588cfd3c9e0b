"""What `labrig predict` or `labrig export` was asked to do."""

from argparse import Namespace
from dataclasses import dataclass

from experiment.inference.opening import ModelSource


@dataclass
class Request:
    """The words and flags of one command.

    Args:
        source: The model that the first words name, with the overrides.
        inputs: The later words that are no overrides.
        flags: The values of all flags, those of the task included.
    """

    source: ModelSource
    inputs: list[str]
    flags: Namespace
