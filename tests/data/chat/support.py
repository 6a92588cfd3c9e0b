"""Small tokenizers with chat templates in the manner of several model families, and rows to give them."""

import json
import re
from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from data.chat.datasets import Conversations
from data.chat.survey import mark_learnt

# Each family has its end-of-text token and its template.
FAMILIES = {
    "smollm": (
        "<|im_end|>",
        "{% if messages[0].role != 'system' %}<|im_start|>system\nBe kind<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    ),
    # It has a start token, trims the texts, and ends a tool call with another token.
    "llama": (
        "</s>",
        "{{ bos_token }}{% if tools %}<|head|>tools<|body|>{{ tools | tojson }}<|eot|>{% endif %}"
        "{% for m in messages %}<|head|>{{ m.role }}<|body|>\n\n"
        "{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom|>"
        "{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>"
        "{% else %}{{ m.content | trim }}<|eot|>{% endif %}{% endfor %}"
        "{% if add_generation_prompt %}<|head|>assistant<|body|>\n\n{% endif %}",
    ),
    # It renames the assistant, and refuses a system's message.
    "gemma": (
        "</s>",
        "{{ bos_token }}{% for m in messages %}"
        "{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "<|turn|>{{ 'model' if m.role == 'assistant' else m.role }}\n{{ m.content | trim }}<|over|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|turn|>model\n{% endif %}",
    ),
    # It has no generation prompt, and writes the system's text only in a last message of the user.
    "mistral": (
        "</s>",
        "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
        "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }}: {% endif %}"
        "{{ m.content }}[/INST]{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}",
    ),
    # It ends a whole conversation with one more token, and skips the roles that it does not know.
    "phi": (
        "</s>",
        "{% for m in messages if m.role != 'tool' %}<|{{ m.role }}|>\n{{ m.content }}<|end|>\n{% endfor %}"
        "{{ '<|assistant|>\n' if add_generation_prompt else eos_token }}",
    ),
    # It keeps only the reasoning that follows the user's last message.
    "qwen": (
        "<|im_end|>",
        "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role }}\n"
        "{% if m.role == 'assistant' and 'user' not in messages[loop.index:] | map(attribute='role') %}"
        "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        "{% for call in m.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}<|im_end|>\n"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}",
    ),
    # Its prompt opens the reasoning, which it drops from every answer. It takes arguments only as a text.
    "deepseek": (
        "</s>",
        "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}"
        "{% for call in m.tool_calls %}{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}"
        "{{ eos_token if m.role == 'assistant' }}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|><think>{% endif %}",
    ),
    # Only the next turn's first token ends an answer.
    "glm": (
        "</s>",
        "{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}<|assistant|>{% endif %}",
    ),
    # The last answer ends with another token than the earlier ones.
    "gpt-oss": (
        "<|return|>",
        "{% for m in messages %}<|start|>{{ m.role }}<|message|>{{ m.content }}"
        "{{ '<|return|>' if loop.last and m.role == 'assistant' else '<|end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant{% endif %}",
    ),
    # Two special tokens end an answer.
    "cohere": (
        "<|over|>",
        "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{{ '<|said|>' if m.role == 'assistant' }}"
        "<|over|>{% endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}",
    ),
    # It has no special token at all.
    "vicuna": (
        "</s>",
        "{% for m in messages %}{{ m.role | upper }}: {{ m.content }}\n{% endfor %}"
        "{% if add_generation_prompt %}ASSISTANT: {% endif %}",
    ),
}
ROLE_TOKENS = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool")]
TOOLS = [{"type": "function", "function": {"name": "look"}}]


def new_tokenizer(family="smollm"):
    """Its tokens are bytes, but ` A` is one. It starts a text with <s>, and has no padding token."""
    end_token, template = FAMILIES.get(family, ("</s>", None))
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĠA", "<s>"]
    backend = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, [("Ġ", "A")]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", len(pieces) - 1)]
    )
    special_tokens = sorted({*re.findall(r"<\|\w+\|>|\[/?INST\]", template or ""), *ROLE_TOKENS})
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=end_token,
        extra_special_tokens=special_tokens,
        chat_template=template,
    )


tokenizer_of = cache(new_tokenizer)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def calling(arguments):
    return assistant(
        None, tool_calls=[{"type": "function", "function": {"name": "look", "arguments": arguments}}]
    )


def save(rows, name="train.jsonl"):
    Path(name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return name


def mixed_rows(count):
    """Conversations of many lengths, which all differ."""
    return [{"prompt": f"q{number}", "completion": "ab " * (number * 7 % 23 + 1)} for number in range(count)]


def marked(dataset):
    """The text of each sequence, with the learnt tokens in brackets."""
    corpus = dataset.corpus
    return [mark_learnt(corpus.sequence(number), dataset.tokenizer) for number in range(len(corpus.sides))]


def seen(row, family="smollm", kind=Conversations, **arguments):
    return marked(kind(save([row]), tokenizer_of(family), **arguments))


def learnt_parts(texts):
    return [re.findall("⟦(.*?)⟧", text, re.DOTALL) for text in texts]
