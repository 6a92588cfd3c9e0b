"""The task of continuing a prompt. `--help` imports this file, so it imports torch only inside methods."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from experiment.task import InputResult, Option, Task, TrainedModel

PROMPT = Option("--prompt", action="append", metavar="TEXT", help="for a text that looks like path=value")


class TextGeneration(Task):
    """Continues prompts, with a byte-level model or a causal language model from transformers."""

    title = "language models"
    input_option = PROMPT
    options: ClassVar[Mapping[str, Sequence[Option]]] = {
        "predict": [
            PROMPT,
            Option("--length", type=int, metavar="N", help="tokens to add (default: 200)"),
            Option("--temperature", type=float, metavar="T", help="0 takes the likeliest (default: 0.8)"),
        ]
    }

    def predict(self, trained: TrainedModel, inputs: list[str], flags: Namespace) -> Iterator[InputResult]:
        from experiment.tasks.language.prompts import continue_prompts

        return continue_prompts(trained, inputs + (flags.prompt or []), flags)  # type: ignore[arg-type]
