"""Turning questions into tokens in the way that a run's chat data did."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from concern.chat_templates import prompt_tokens
from concern.config.plan import Call, calls_in
from concern.errors import InputError
from data.chat.datasets import Conversations
from data.chat.examples import parse_question, parse_row
from data.chat.reading import Rows
from data.chat.template import ChatTemplate
from experiment.inference.loading import choose_loader
from experiment.inference.preparation import is_subclass
from experiment.inference.trained import LoadedModel
from experiment.tasks.language.prompts import encode_prompt

PROMPT_KEYS = {"prompt", "messages", "conversations", "chosen"}


def chat_datasets(trained: LoadedModel, loader_name: str | None = None) -> list[Call]:
    """Return the constructor call of each chat dataset in the named loader or the default one."""
    calls = calls_in(choose_loader(trained.config, loader_name))
    return [call for call in calls if is_subclass(call.component, Conversations)]


@dataclass
class Prompter:
    """Writes the prompt of a row of chat data.

    Args:
        template: Whether a prompt that is a text becomes a user's message, as in `Conversations`.
        template_args: Variables for the chat template.
    """

    tokenizer: Any
    template: bool = True
    template_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.uses_template = self.template and bool(self.tokenizer.chat_template)
        self.adapt = ChatTemplate(self.tokenizer, {}, max_length=0, learns_empty=False).adapt

    @classmethod
    def of_run(cls, trained: LoadedModel, tokenizer: Any, loader_name: str | None = None) -> "Prompter":
        """Return the prompter with the settings of a loader's chat dataset."""
        arguments = next((call.arguments for call in chat_datasets(trained, loader_name)), {})
        template_args = trained.build(arguments.get("template_args"))
        return cls(tokenizer, arguments.get("template", True), template_args or {})

    def ask(self, fields: Any, system: str | None = None) -> tuple[list[int], str | None]:
        """Return the tokens of a row's prompt, and its true answer. `system` is for a row that has none."""
        row = {"system": system} | parse_row(fields)
        try:
            json.dumps(row, ensure_ascii=False, default=str).encode()
        except UnicodeEncodeError as error:
            raise InputError(f"a text has {error.object[error.start]!a}, which is no character") from None
        prompt, tools, reference, arguments = parse_question(row)
        uses_template = self.uses_template or row["system"]
        has_messages = any(isinstance(row.get(key), list | dict) for key in (*PROMPT_KEYS, "completion"))
        # The start that two whole texts of a pair share takes no template either.
        if not (has_messages or (uses_template and "prompt" in row)):
            return encode_prompt(self.tokenizer, str(row.get("prompt", prompt))), reference
        if not isinstance(prompt, str):
            prompt = list(map(self.adapt, prompt))
        return prompt_tokens(self.tokenizer, prompt, tools, **{**self.template_args, **arguments}), reference


class Prompts(list[dict[str, Any]]):
    """The prompt and the true answer of every row, in order, as a dataset for a TextGenerator."""

    def __init__(
        self,
        rows: Rows,
        prompter: Prompter,
        system: str | None,
        is_wanted: Callable[[Any], bool] | None = None,
    ) -> None:
        """Read all rows, so that a bad one is refused before the first is answered.

        `is_wanted` selects some of the rows, and `system` is the system prompt of those that have none.
        """
        for place, fields in rows:
            try:
                if is_wanted and not is_wanted(fields):
                    continue
                row = parse_row(fields)
                is_plain_text = "text" in row and not row.keys() & PROMPT_KEYS
                prompt, reference = ([], None) if is_plain_text else prompter.ask(row, system)
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            self.append({"prompts": prompt, "references": reference, "id": row.get("id")})
        if not any(sample["prompts"] for sample in self):
            raise InputError(f"{rows.name} has nothing to answer; give its rows a `prompt` or `messages`")
        if all(sample["id"] is None for sample in self):
            for sample in self:
                del sample["id"]

    @staticmethod
    def collate(samples: list[dict[str, Any]]) -> dict[str, list[Any]]:
        return {key: [sample[key] for sample in samples] for key in samples[0]}
