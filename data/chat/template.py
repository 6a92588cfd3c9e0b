"""Writing an example as text with the tokenizer's chat template, and finding the parts that are learnt.

An answer is learnt as the model will have to write it: after the template's prompt for that turn, up to the
token that ends the turn. Both are observed by rendering the conversation up to there, so a template needs no
`generation` marks. Answers share one passage while each rendering continues the one before it. A template
that rewrites earlier turns, as by dropping their reasoning, gives several passages.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from os.path import commonprefix
from typing import Any

from concern.chat_templates import MARK, TurnEnding, render, turn_ending
from concern.errors import InputError
from data.chat.corpus import Fate
from data.chat.examples import Dialogue, Example, PlainText
from data.chat.messages import Message

# Some templates write today's date, which would give a run other tokens when it is resumed or repeated.
TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
FIXED_DATE = datetime(2026, 1, 1)
TAG = re.compile(r"<[^<>\s]*>|\[/?[A-Z_]+\]")
# A prompt with fewer characters than this for each allowed token is taken to fit, without tokenizing it.
CHARACTERS_PER_TOKEN = 6
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
OTHER_TEMPLATE = "give the tokenizer a `chat_template` that does"


@dataclass
class Passage:
    """A text that the model reads in one piece.

    Args:
        spans: The start and the end of each learnt part, in characters.
        is_plain: Whether no template wrote the text, so that the tokenizer's start token is still missing.
        omissions: What is missing from the text, such as the turns that start beyond the length limit.
    """

    text: str
    spans: list[tuple[int, int]]
    is_plain: bool = False
    omissions: set[Fate] = field(default_factory=set)


class ChatTemplate:
    """A tokenizer's chat template.

    Args:
        tokenizer: A tokenizer from transformers.
        arguments: Variables for the template, such as `enable_thinking`.
        max_length: Turns that start after this many tokens need not be written.
        learns_empty: Whether an empty answer is learnt, as its end token alone.
    """

    def __init__(
        self, tokenizer: Any, arguments: Mapping[str, Any], max_length: int, learns_empty: bool
    ) -> None:
        self.tokenizer = tokenizer
        self.arguments = dict(arguments)
        self.max_length = max_length
        self.learns_empty = learns_empty

    def passages(self, example: Example) -> list[Passage]:
        """Return the passages from which an example is learnt. It has none if prompt or answer is blank."""
        if isinstance(example, PlainText):
            return list(self.plain_passages(example))
        if not self.tokenizer.chat_template:
            raise InputError(
                "the tokenizer has no chat template; give it a `chat_template`, or load a chat model's "
                "tokenizer"
            )
        if example.first_learnt == 1 and not example.messages[0]["content"].strip():
            return []  # A blank cell of a table would teach the model to answer without being asked.
        self.refuse_written_prompt(example)
        messages = [self.adapt(message) for message in example.messages]
        passages: list[Passage] = []
        omissions: set[Fate] = set()
        checked = 0
        for index in range(max(example.first_learnt, 1), len(messages)):
            if not self.is_learnt(messages[index]):
                continue
            history = messages[:index]
            try:
                prompt = self.render(history, example, add_generation_prompt=True)
            except InputError:
                if any(message["role"] == "user" for message in history):
                    raise
                continue  # The template has no way to ask for a greeting before the user has spoken.
            if passages and self.is_too_long(prompt):
                omissions.add(Fate.CUT)
                break
            self.require_shown(history, checked, prompt, example)
            checked = index
            text, start = self.write_answer(history, messages[index], prompt, example)
            omissions.update(find_omissions(example, prompt, messages[index], text[start:]))
            spans = passages.pop().spans if passages and text.startswith(passages[-1].text) else []
            passages.append(Passage(text, [*spans, (start, len(text))], omissions=omissions))
        return passages

    def plain_passages(self, example: PlainText) -> Iterator[Passage]:
        """Yield a text that takes no template as a passage that ends with the tokenizer's end token."""
        if example.completion.strip() or self.learns_empty:
            text, end_token = example.prompt + example.completion, self.tokenizer.eos_token or ""
            if not example.completion.rstrip().endswith(end_token):
                text += end_token
            yield Passage(text, [(len(example.prompt), len(text))], is_plain=True)

    def is_learnt(self, message: Message) -> bool:
        """Return whether a message is an answer that the model should learn."""
        if message["role"] != "assistant" or message.get("weight") == 0:
            return False
        return bool(message["content"].strip() or "tool_calls" in message or self.learns_empty)

    def is_too_long(self, prompt: str) -> bool:
        """Return whether a prompt surely leaves no room for an answer. That bounds the work on a long row."""
        if len(prompt) < CHARACTERS_PER_TOKEN * self.max_length:
            return False
        return len(self.tokenizer.encode(prompt, add_special_tokens=False, verbose=False)) > self.max_length

    def render(self, messages: list[Message], dialogue: Dialogue, add_generation_prompt: bool = False) -> str:
        """Return some messages of a dialogue as the template writes them."""
        arguments = self.arguments | dialogue.arguments
        arguments["add_generation_prompt"] = add_generation_prompt
        template = self.tokenizer.get_chat_template(tools=arguments.get("tools"))
        return render(self.tokenizer, messages, **arguments | {"chat_template": with_fixed_date(template)})

    def write_answer(
        self, history: list[Message], answer: Message, prompt: str, dialogue: Dialogue
    ) -> tuple[str, int]:
        """Return the conversation up to the token that ends `answer`, and where the answer starts in it."""
        text = self.render([*history, answer], dialogue)
        start = len(prompt)
        if not text.startswith(prompt):
            text, start = self.after_prompt(history, answer, prompt, text, dialogue)
        if not shows_content(text[start:], answer["content"]):
            # Some templates drop the reasoning even from the last answer, although the model must write it.
            marked = answer | {"content": MARK}
            text = self.render([*history, marked], dialogue)
            if MARK not in text:
                raise InputError(f"the chat template does not write the text of {answer['content']!r:.40}")
            text, start = self.after_prompt(history, marked, prompt, text, dialogue)
            text = text.replace(MARK, answer["content"])
            start = len(prompt) if text.startswith(prompt) else start
        for call in answer.get("tool_calls", ()):
            if (name := call["function"]["name"]) not in text[start:]:
                raise InputError(f"the chat template does not write the call of `{name}`; {OTHER_TEMPLATE}")
        return self.ending.close(text, is_call="tool_calls" in answer), start

    def after_prompt(
        self, history: list[Message], answer: Message, prompt: str, text: str, dialogue: Dialogue
    ) -> tuple[str, int]:
        """Return a conversation and the start of its last answer, where `text` does not start with `prompt`.

        The prompt may end in something that the answer lacks, such as the start of some reasoning. Or the two
        differ earlier, as when a template puts the system's text only before a turn that is still to be
        answered. So both are divided where the last message of the history ends, and the prompt's first part
        is joined with the text's second.
        """
        marked = [*history[:-1], history[-1] | {"content": MARK}]
        opening = shared_ending(prompt, self.render(marked, dialogue, add_generation_prompt=True))
        rest = shared_ending(text, self.render([*marked, answer], dialogue))
        context = prompt.removesuffix(opening)
        return context + rest, len(context) + len(commonprefix([opening, rest]))  # noqa: RUF071

    def require_shown(self, history: list[Message], start: int, prompt: str, dialogue: Dialogue) -> None:
        """Raise an InputError if `prompt` lacks a message of the `history`, from `start` on."""
        for index, message in enumerate(history[start:], start):
            if message["role"] != "assistant" and message["content"].strip() not in prompt:
                # The template may only have escaped or edited the text.
                marked = [*history[:index], message | {"content": MARK}, *history[index + 1 :]]
                if MARK not in self.render(marked, dialogue, add_generation_prompt=True):
                    raise InputError(
                        f"the chat template does not write the `{message['role']}` message "
                        f"{message['content']!r:.40}; remove that, or {OTHER_TEMPLATE}"
                    )

    def refuse_written_prompt(self, dialogue: Dialogue) -> None:
        """Raise an InputError if the dialogue's only prompt has been through the template already."""
        ending = self.prompt_ending if dialogue.first_learnt == 1 else ""
        if ending and dialogue.messages[0]["content"].rstrip().endswith(ending):
            raise InputError(
                f"the prompt ends with {ending!r}, so it is written in the chat template already; "
                "set `template: false`, or give the bare text"
            )

    def adapt(self, message: Message) -> Message:
        """Return a message with its tool calls as the template takes them, and no end token of its own."""
        if message["role"] != "assistant":
            return message
        if self.ending.token and message["content"].rstrip().endswith(self.ending.token):
            message = message | {"content": message["content"].rstrip().removesuffix(self.ending.token)}
        if "tool_calls" in message and self.takes_arguments_as_text:
            return with_arguments_as_text(message)
        return message

    @cached_property
    def ending(self) -> TurnEnding:
        return turn_ending(self.tokenizer)

    @cached_property
    def prompt_ending(self) -> str:
        """What the template writes after a user's text, if that has a special token, and else nothing."""
        with suppress(InputError):
            prompt = self.render(
                [{"role": "user", "content": MARK}], Dialogue([]), add_generation_prompt=True
            )
            ending = prompt.rpartition(MARK)[2].strip()
            if any(token in ending for token in self.tokenizer.get_added_vocab() if token.strip()):
                return ending
        return ""

    @cached_property
    def takes_arguments_as_text(self) -> bool:
        """Whether the template fails on a call's arguments as a dict, or writes them as Python would."""
        call = {
            "type": "function",
            "id": "a1b2c3d4e",
            "function": {"name": "look", "arguments": {"key": MARK}},
        }
        answer = {"role": "assistant", "content": "", "tool_calls": [call]}

        def is_written(answer: Message) -> bool:
            with suppress(InputError):
                text = self.render([{"role": "user", "content": "Hello"}, answer], Dialogue([]))
                return MARK in text and "{'key'" not in text
            return False

        return not is_written(answer) and is_written(with_arguments_as_text(answer))


@cache
def with_fixed_date(template: str) -> str:
    """Return a template that writes FIXED_DATE in place of today's."""
    return TODAY.sub(lambda match: json.dumps(FIXED_DATE.strftime(match[2])), template)


def find_omissions(dialogue: Dialogue, prompt: str, answer: Message, written_answer: str) -> Iterator[Fate]:
    """Yield what the template leaves out of a turn. That is no error, since a server does the same."""
    functions = [tool.get("function", tool) for tool in dialogue.arguments.get("tools", ())]
    if any(isinstance(each, dict) and str(each.get("name", "")) not in prompt for each in functions):
        yield Fate.NO_TOOLS
    if not all(shows_content(written_answer, str(answer.get(key, ""))) for key in REASONING_KEYS):
        yield Fate.NO_REASONING


def with_arguments_as_text(message: Message) -> Message:
    """Return a message in which the arguments of each tool call are a text of JSON."""
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls}


def shows_content(text: str, content: str) -> bool:
    """Return whether a text has all of `content`, apart from tags such as <think> and their spaces."""
    return content in text or all(part.strip() in text for part in TAG.split(content))


def shared_ending(first: str, second: str) -> str:
    """Return the longest text with which both texts end."""
    return commonprefix([first[::-1], second[::-1]])[::-1]  # noqa: RUF071
