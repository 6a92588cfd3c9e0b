"""The task of chatting. `--help` imports this file, so it imports torch only inside methods."""

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from experiment.inference.data_task import DataTask, FolderParts
from experiment.task import InputResult, Option
from experiment.tasks.language.task import GENERATION_OPTIONS, PROMPT


class ChatCompletion(DataTask):
    """Answers prompts through the tokenizer's chat template."""

    title = "chat models"
    input_option = PROMPT
    options: ClassVar[Mapping[str, Sequence[Option]]] = {
        "predict": [*GENERATION_OPTIONS, Option("--system", metavar="TEXT", help="the system prompt")]
    }

    def predict(self, trained: Any, inputs: list[str], flags: Namespace) -> Iterator[InputResult]:
        from experiment.tasks.chat.predicting import answer_questions

        return answer_questions(trained, inputs + (flags.prompt or []), flags)

    def open_data(self, trained: Any, name: str, flags: Namespace) -> Any:
        from experiment.tasks.chat.predicting import open_prompts

        return open_prompts(trained, name, flags)

    def folder_parts(self, trained: Any) -> FolderParts:
        from experiment.tasks.chat.exporting import chat_parts

        return chat_parts(trained)
