"""What `labrig predict` or `labrig export` was asked to do."""

from argparse import Namespace
from dataclasses import dataclass

from experiment.inference.opening import ModelSource


@dataclass
class Request:
    """The parsed command line of `labrig predict` or `labrig export`.

    Args:
        source: The model that the first arguments name, with the overrides.
        inputs: The remaining positional arguments that are not overrides, such as image paths.
        flags: The values of all flags, those of the task included.
    """

    source: ModelSource
    inputs: list[str]
    flags: Namespace
