"""What a tokenizer's chat template makes of a prompt, and the token with which it ends an answer."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from concern.errors import InputError

Messages = Sequence[Mapping[str, Any]]

# A placeholder for a message's text, which is easy to find in a rendering. No real text has its end marks.
MARK = "\ue000mark\ue001"


def render(tokenizer: Any, messages: Messages, **arguments: Any) -> str:
    """Return the messages as the chat template writes them. Raise InputError if the template refuses them."""
    from jinja2 import TemplateError

    if not tokenizer.chat_template:
        raise InputError("the tokenizer has no chat template; give it one with its argument `chat_template`")
    try:
        return tokenizer.apply_chat_template(list(messages), tokenize=False, **arguments)
    except (TemplateError, TypeError) as error:
        raise InputError(f"the chat template does not take these messages: {error}") from None


def prompt_tokens(
    tokenizer: Any, prompt: str | Messages, tools: Sequence[Any] | None = None, **arguments: Any
) -> list[int]:
    """Return the tokens after which the assistant answers a user's text, or a list of messages.

    `arguments` are variables of the template, such as `enable_thinking`.
    """
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    text = render(tokenizer, messages, tools=tools, add_generation_prompt=True, **arguments)
    return list(tokenizer(text, add_special_tokens=False)["input_ids"])  # The template writes those itself.


@dataclass(frozen=True)
class TurnEnding:
    """How a chat template ends an assistant's turn.

    Args:
        token: The token at which generation stops. It is empty if there is none.
        trailer: What the template writes after that token. The model need not learn to write it.
        is_written: Whether the template writes the token. If not, it opens the next turn, or is the
            tokenizer's end token.
        after_call: The token that ends a turn with a tool call, if the template writes no `token`.
    """

    token: str
    trailer: str = ""
    is_written: bool = True
    after_call: str = ""

    def close(self, text: str, is_call: bool) -> str:
        """Return a rendered conversation up to the token that ends its last turn, the assistant's."""
        if self.is_written:
            return text.removesuffix(self.trailer).rstrip()
        token = self.after_call if is_call else self.token
        return text.rstrip().removesuffix(token) + token


def turn_ending(tokenizer: Any) -> TurnEnding:
    """Return how the template ends an answer, found by rendering one with and without a later message.

    The token may differ from the tokenizer's end token, which in many models ends only a whole document.
    """
    end_token = tokenizer.eos_token or ""
    added = [token for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]

    def ending_before(*roles: str) -> str:
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": MARK}]
        messages += [{"role": role, "content": "Thanks"} for role in roles]
        with suppress(InputError):  # A template need not take every role.
            return render(tokenizer, messages).partition(MARK)[2].partition("Thanks")[0]
        return ""

    def first_token_in(text: str) -> str:
        found = [token for token in added if token.content in text]
        found.sort(key=lambda token: (not token.special, text.index(token.content), -len(token.content)))
        return found[0].content if found else ""

    def opening_of(role: str) -> str:
        rest = ending_before(role).removeprefix(last.rstrip()).lstrip()
        return token if rest.startswith(token := first_token_in(rest)) else ""

    last = ending_before()
    ends_every_turn = end_token and end_token in last and end_token in ending_before("user")
    if token := (end_token if ends_every_turn else first_token_in(last)):
        return TurnEnding(token, last.partition(token)[2])
    token = opening_of("user") or end_token
    return TurnEnding(token, is_written=False, after_call=opening_of("tool") or token)


def turn_end_ids(tokenizer: Any) -> list[int]:
    """Return the tokens that end an assistant's turn. A tokenizer may have none."""
    ending = turn_ending(tokenizer)
    tokens = [token for token in dict.fromkeys([ending.token, ending.after_call]) if token]
    return tokenizer.convert_tokens_to_ids(tokens)
