"""What a tokenizer's chat template makes of a prompt, and the token with which it ends an answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from concern.errors import InputError

Messages = Sequence[Mapping[str, Any]]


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


def turn_end_ids(tokenizer: Any) -> list[int]:
    """Return the token that the template writes after an assistant's text, or no token if it writes none.

    It may differ from the tokenizer's end token, which in many models ends only a whole document.
    """
    answer = "Here the answer ends"
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": answer}]
    ending = render(tokenizer, messages).rpartition(answer)[2]
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer(ending, add_special_tokens=False)["input_ids"]
    return [token for token in tokens if token in added and str(added[token]).strip()][:1]
