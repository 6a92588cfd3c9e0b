"""The task of continuing a prompt. `--help` imports this file, so it imports torch only inside methods."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from experiment.task import InputResult, Option, Task, TrainedModel

PROMPT = Option("--prompt", action="append", metavar="TEXT", help="for a text that looks like path=value")
GENERATION_OPTIONS = [
    PROMPT,
    Option("--length", type=int, metavar="N", help="tokens to add (default: 200, or 256 for an answer)"),
    Option("--max-new-tokens", dest="length", type=int, metavar="N", help="another name for --length"),
    Option(
        "--temperature",
        type=float,
        metavar="T",
        help="0 takes the likeliest (default: 0.8, or 0 for an answer)",
    ),
    Option("--top-p", type=float, metavar="P", help="sample from the likeliest tokens that add up to P"),
    Option("--top-k", type=int, metavar="K", help="sample from the K likeliest tokens"),
    Option("--repetition-penalty", type=float, metavar="R", help="above 1, makes repeats less likely"),
    Option("--num-beams", type=int, metavar="N", help="search with N beams"),
]


class TextGeneration(Task):
    """Continues prompts, with a byte-level model or a language model from transformers."""

    title = "language models"
    input_option = PROMPT
    options: ClassVar[Mapping[str, Sequence[Option]]] = {"predict": GENERATION_OPTIONS}

    def predict(self, trained: TrainedModel, inputs: list[str], flags: Namespace) -> Iterator[InputResult]:
        from experiment.tasks.language.prompts import continue_prompts

        return continue_prompts(trained, inputs + (flags.prompt or []), flags)  # type: ignore[arg-type]
