"""A language model's part in `predict`. `--help` imports this file, so it stays light."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from experiment.inference.tasks import Option, Task

if TYPE_CHECKING:
    from experiment.inference.request import Request


class Language(Task):
    title = "language models"
    reads_inputs = True
    input_option = Option(
        "--prompt", action="append", metavar="TEXT", help="for a text that looks like path=value"
    )
    options: ClassVar[Mapping[str, Sequence[Option]]] = {
        "predict": [
            input_option,
            Option("--length", type=int, metavar="N", help="tokens to add (default: 200)"),
            Option("--temperature", type=float, metavar="T", help="0 takes the likeliest (default: 0.8)"),
        ]
    }

    def claims(self, request: "Request") -> bool:
        is_causal = any("ForCausalLM" in name for name in request.classes)
        return is_causal or bool(request.classes & {"ByteTransformer", "TokenWindows"})

    def predict(self, request: "Request") -> None:
        from experiment.tasks.language.prompts import continue_prompts

        continue_prompts(request)
