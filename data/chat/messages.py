"""Checking a row's messages, and bringing them into the form that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from concern.errors import InputError, nearest

Message = dict[str, Any]

SHAREGPT_KEYS = {"from": "role", "value": "content"}
USUAL_ROLES = ("system", "developer", "user", "assistant", "tool")
# Some templates know these roles too. Any other is likely a mistake, which would leave an answer unlearnt.
RARE_ROLES = ("ipython", "function", "observation", "environment", "documents", "tool_results")
ROLE_SPELLINGS = {"human": "user", "gpt": "assistant", "model": "assistant", "bot": "assistant"}


def parse_text(value: Any, subject: str) -> str:
    """Return a value as text, or raise an InputError about `subject`, such as "`prompt`"."""
    if type(value) is int:
        return str(value)
    if value is None:
        raise InputError(f"{subject} is missing; give it a text")
    if not isinstance(value, str):
        raise InputError(f"{subject} holds {value!r:.40}, which is no text; put it in quotes")
    return value


def parse_json(value: Any, subject: str) -> Any:
    """Return what a text holds as JSON, as tables store nested values. Other values are unchanged."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value) if value.strip() else None
    except json.JSONDecodeError as error:
        raise InputError(f"{subject} holds {value!r:.40}, which is not valid JSON: {error.msg}") from None


def parse_dicts(value: Any, subject: str) -> list[dict[str, Any]]:
    """Return a list of dicts, or raise an InputError. The list or its items may be JSON in a text."""
    items = parse_json(value, subject)
    if not isinstance(items, list):
        raise InputError(f"{subject} must be a list, but holds {value!r:.40}")
    items = [parse_json(item, f"an item of {subject}") for item in items]
    for item in items:
        if not isinstance(item, dict):
            raise InputError(f"{subject} holds {item!r:.40}, which is no JSON object")
    return items


def parse_messages(value: Any, key: str) -> list[Message]:
    """Return the messages under a row's `key`, each with a known `role` and a text as its `content`."""
    messages = parse_dicts([value] if isinstance(value, Mapping) else value, f"`{key}`")
    return [parse_message(item, f"message {number} of `{key}`") for number, item in enumerate(messages, 1)]


def parse_message(fields: Mapping[str, Any], subject: str) -> Message:
    """Return one message in the form that templates take, or raise an InputError about `subject`."""
    new_keys = {} if "role" in fields else SHAREGPT_KEYS
    message = {new_keys.get(key, key): value for key, value in fields.items() if value is not None}
    role = parse_text(message.get("role"), f"the `role` of {subject}").strip().lower()
    message["role"] = role = ROLE_SPELLINGS.get(role, role)
    if role not in USUAL_ROLES and role not in RARE_ROLES:
        advice = f"did you mean `{match}`?" if (match := nearest(role, USUAL_ROLES)) else ""
        raise InputError(
            f"{subject} has the role `{role}`; {advice or 'use system, user, assistant or tool'}"
        )
    if message.get("weight", 1) not in (0, 1):
        raise InputError(f"the `weight` of {subject} must be 0 or 1")
    calls = message.pop("tool_calls", None) or message.pop("function_call", None) or []
    calls = parse_dicts([calls] if isinstance(calls, dict) else calls, f"the `tool_calls` of {subject}")
    if calls:
        message["tool_calls"] = [parse_call(call, subject) for call in calls]
        message.setdefault("content", "")
    message["content"] = parse_content(message.get("content"), role, f"the `content` of {subject}")
    return message


def parse_content(content: Any, role: str, subject: str) -> str:
    """Return a message's content as text. A list of text parts is joined, and a tool's result may be JSON."""
    if isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content):
        if all(part["type"] == "text" for part in content):
            return "".join(parse_text(part.get("text"), subject) for part in content)
        if role != "tool":
            kind = next(part["type"] for part in content if part["type"] != "text")
            raise InputError(f"{subject} has a part of the type `{kind}`, but only text can be learnt")
    if role == "tool" and content is not None and not isinstance(content, str):
        return json.dumps(content, ensure_ascii=False, default=str)
    return parse_text(content, subject)


def parse_call(call: dict[str, Any], subject: str) -> dict[str, Any]:
    """Return a tool call in OpenAI's form, but with its arguments as a dict.

    OpenAI stores them as a text of JSON, which most templates would quote and escape once more.
    """
    function = parse_json(call.get("function", call), f"a tool call in {subject}")
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise InputError(f"a tool call in {subject} has no `name`")
    arguments = parse_json(function.get("arguments"), f"the `arguments` of {function['name']} in {subject}")
    others = {key: value for key, value in call.items() if key not in ("name", "arguments")}
    return {
        "type": "function",
        **others,
        "function": {"name": function["name"], "arguments": arguments or {}},
    }
