"""Turning a row of chat data into what is to be learnt from it, whichever of the usual keys it has."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from os.path import commonprefix
from typing import Any, NamedTuple

from concern.errors import InputError
from data.chat.messages import Message, parse_dicts, parse_json, parse_messages, parse_text
from data.files.tables import normalize_title

Row = dict[str, Any]


@dataclass
class Dialogue:
    """Messages for the chat template. The assistant's are learnt, from the index `first_learnt` on.

    `arguments` are the row's own variables for the template, such as `tools`.
    """

    messages: list[Message]
    first_learnt: int = 0
    arguments: dict[str, Any] = field(default_factory=dict)

    def content(self) -> list[Any]:
        """Return the values to hash. One question with its answer gives the same as a PlainText of them."""
        roles = [message["role"] for message in self.messages if len(message) == 2]
        if roles == ["user", "assistant"] and len(self.messages) == 2 and not self.arguments:
            return [message["content"] for message in self.messages]
        return [self.messages, self.arguments]


class PlainText(NamedTuple):
    """A text that takes no template, of which the `completion` is learnt."""

    prompt: str
    completion: str

    def content(self) -> list[Any]:
        return list(self)


Example = Dialogue | PlainText


class Question(NamedTuple):
    """What a model is asked, with the row's own variables for the template and its answer, if it has one."""

    prompt: list[Message] | str
    tools: list[dict[str, Any]] | None
    reference: str | None
    arguments: dict[str, Any]


def parse_conversation(fields: Any, uses_template: bool) -> Example:
    """Return the example in a row of `prompt` and `completion`, of `messages`, or of `text`.

    Without `uses_template`, a prompt and a completion that are both texts are joined as they are.
    """
    row = parse_row(fields)
    if "completion" in row and (row["completion"] or not row.get("messages")):
        if row.get("label") is False:
            raise InputError("`label` is false, which marks a bad completion; remove such rows")
        return answering(row, "completion", uses_template)
    if key := key_of_messages(row):
        return dialogue_of(row, parse_messages(row[key], key), [], learns_prompt=True)
    if "text" in row:
        return PlainText("", parse_text(row["text"], "`text`"))
    advice = "it needs `messages`, or `prompt` and `completion`, or `text`"
    if "chosen" in row:
        advice += "; pairs of answers are for `Preferences`, as in the recipe dpo"
    raise InputError(f"{describe_keys(fields)}, but {advice}")


def parse_preference(fields: Any, uses_template: bool) -> tuple[Example, Example]:
    """Return a row's chosen and rejected example. If it has no `prompt`, their common start is that."""
    row = parse_row(fields)
    if not ("chosen" in row and "rejected" in row):
        raise InputError(
            f"{describe_keys(fields)}, but it needs `chosen` and `rejected`, and may have `prompt`"
        )
    if isinstance(row["chosen"], list) and isinstance(row["rejected"], list):
        chosen, rejected = (parse_messages(row[key], key) for key in ("chosen", "rejected"))
        if holds_prompt(chosen, row.get("prompt")):
            return parting_dialogues(row, chosen, rejected)
    elif "prompt" not in row:
        return parting_texts(*(parse_text(row[key], f"`{key}`") for key in ("chosen", "rejected")))
    return answering(row, "chosen", uses_template), answering(row, "rejected", uses_template)


def parse_question(fields: Any) -> Question:
    """Return what a row asks, and its last answer as the reference. The row need not have an answer."""
    row = parse_row(fields)
    example: Example
    if "chosen" in row:
        example = parse_preference(fields, uses_template=False)[0]
    elif "prompt" in row and not ("completion" in row or key_of_messages(row)):
        example = dialogue_of(row, as_messages(row["prompt"], "prompt", "user"), [])
    else:
        example = parse_conversation(fields, uses_template=False)
    if isinstance(example, PlainText):
        if not example.prompt:
            raise InputError("the row has only a `text`, and so no prompt to answer")
        return Question(example.prompt, None, example.completion, {})
    messages, arguments = example.messages, dict(example.arguments)
    tools = arguments.pop("tools", None)
    if not messages:
        raise InputError("the row has no messages")
    if messages[-1]["role"] == "assistant":
        return Question(messages[:-1], tools, messages[-1]["content"], arguments)
    return Question(messages, tools, None, arguments)


def parse_row(fields: Any) -> Row:
    """Return a row's values other than None, under keys in lower case."""
    if not isinstance(fields, Mapping):
        raise InputError(
            f"the row is {fields!r:.40}, but must be a JSON object with a key such as `messages`"
        )
    return {normalize_title(str(key)): value for key, value in fields.items() if value is not None}


def describe_keys(fields: Mapping[str, Any]) -> str:
    """Return a clause that says which keys of a row have a value."""
    keys = ", ".join(f"`{key}`" for key, value in fields.items() if value is not None)
    return f"the row has {keys or 'no values':.200}"


def key_of_messages(row: Row) -> str | None:
    """Return the key under which the row has a whole conversation, if it has one."""
    return next((key for key in ("messages", "conversations") if row.get(key, "") != ""), None)


def as_messages(value: Any, key: str, role: str) -> list[Message]:
    """Return the messages under a row's `key`. A text is one message of `role`."""
    if isinstance(value, list | dict):
        return parse_messages(value, key)
    return [{"role": role, "content": parse_text(value, f"`{key}`")}]


def answering(row: Row, key: str, uses_template: bool) -> Example:
    """Return the example in which the value under `key` answers the row's `prompt`."""
    prompt, answer = row.get("prompt"), row[key]
    if (
        uses_template
        or row.get("system")
        or isinstance(prompt, list | dict)
        or isinstance(answer, list | dict)
    ):
        return dialogue_of(row, as_messages(prompt, "prompt", "user"), as_messages(answer, key, "assistant"))
    return PlainText(parse_text(prompt, "`prompt`"), parse_text(answer, f"`{key}`"))


def dialogue_of(
    row: Row, prompt: list[Message], answer: list[Message], learns_prompt: bool = False
) -> Dialogue:
    """Return these messages as a dialogue, with the row's `system`, `tools` and `chat_template_kwargs`."""
    if row.get("system") and not any(message["role"] == "system" for message in prompt):
        prompt = [{"role": "system", "content": parse_text(row["system"], "`system`")}, *prompt]
    arguments = parse_json(row.get("chat_template_kwargs"), "`chat_template_kwargs`") or {}
    if not isinstance(arguments, dict):
        raise InputError(f"`chat_template_kwargs` holds {arguments!r:.40}, which is no JSON object")
    if tools := parse_dicts(row.get("tools") or [], "`tools`"):
        arguments = arguments | {"tools": tools}
    return Dialogue(prompt + answer, 0 if learns_prompt else len(prompt), arguments)


def holds_prompt(answer: list[Message], prompt: Any) -> bool:
    """Return whether a list of messages is a whole conversation, and not only the answer to `prompt`."""
    if prompt is None:
        return True
    if isinstance(prompt, list):
        return answer[: len(prompt)] == parse_messages(prompt, "prompt")
    return bool(answer) and answer[0]["role"] != "assistant"


def parting_dialogues(row: Row, chosen: list[Message], rejected: list[Message]) -> tuple[Dialogue, Dialogue]:
    """Return two whole conversations as dialogues that are learnt from the first message that differs."""
    shared = 0
    while shared < min(len(chosen), len(rejected)) - 1 and chosen[shared] == rejected[shared]:
        shared += 1
    if not shared or any(side[shared]["role"] != "assistant" for side in (chosen, rejected)):
        raise InputError(
            "`chosen` and `rejected` must start with the same prompt, and then differ in an answer of the "
            "assistant; or give the `prompt`, and only the answers under those keys"
        )
    prompt = chosen[:shared]
    return dialogue_of(row, prompt, chosen[shared:]), dialogue_of(row, prompt, rejected[shared:])


def parting_texts(chosen: str, rejected: str) -> tuple[PlainText, PlainText]:
    """Return two whole texts as examples that are learnt from the first word that differs."""
    shared = commonprefix([chosen, rejected])  # noqa: RUF071 - These are no paths.
    end = len(shared[: max(shared.rfind(" "), shared.rfind("\n") + 1)])
    if not end:
        raise InputError(
            "the row has no `prompt`, and `chosen` and `rejected` do not start alike; give it one"
        )
    return PlainText(chosen[:end], chosen[end:]), PlainText(chosen[:end], rejected[end:])
