"""Which tokens are learnt, under the chat templates of many model families."""

from datetime import datetime

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from concern.chat_templates import prompt_tokens, turn_end_ids
from concern.errors import InputError
from data.chat.datasets import Conversations, Preferences
from data.chat.examples import Dialogue
from data.chat.template import ChatTemplate
from data.chat.tokenizing import tokenize
from tests.data.chat.support import (
    FAMILIES,
    TOOLS,
    assistant,
    calling,
    learnt_parts,
    marked,
    new_tokenizer,
    save,
    seen,
    system,
    tokenizer_of,
    user,
)

TWO_TURNS = {"messages": [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]}
EXPECTED = {
    "smollm": [
        "<|im_start|>system\nBe kind<|im_end|>\n<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n"
        "⟦A1<|im_end|>⟧\n<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n⟦A2<|im_end|>⟧"
    ],
    "llama": [
        "<s><|head|>user<|body|>\n\nQ1<|eot|><|head|>assistant<|body|>\n\n⟦A1<|eot|>⟧"
        "<|head|>user<|body|>\n\nQ2<|eot|><|head|>assistant<|body|>\n\n⟦A2<|eot|>⟧"
    ],
    "gemma": [
        "<s><|turn|>user\nQ1<|over|>\n<|turn|>model\n⟦A1<|over|>⟧\n"
        "<|turn|>user\nQ2<|over|>\n<|turn|>model\n⟦A2<|over|>⟧"
    ],
    "mistral": ["<s>[INST] Q1[/INST]⟦ A1</s>⟧[INST] Q2[/INST]⟦ A2</s>⟧"],
    "phi": [
        "<|user|>\nQ1<|end|>\n<|assistant|>\n⟦A1<|end|>⟧\n<|user|>\nQ2<|end|>\n<|assistant|>\n⟦A2<|end|>⟧"
    ],
    "qwen": [
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\n⟦<think></think>A1<|im_end|>⟧",
        "<|im_start|>user\nQ1<|im_end|>\n<|im_start|>assistant\nA1<|im_end|>\n"
        "<|im_start|>user\nQ2<|im_end|>\n<|im_start|>assistant\n⟦<think></think>A2<|im_end|>⟧",
    ],
    "deepseek": ["<s><|user|>Q1<|assistant|>⟦A1</s>⟧<|user|>Q2<|assistant|>⟦A2</s>⟧"],
    "glm": ["<|user|>\nQ1<|assistant|>⟦\nA1<|user|>⟧\nQ2<|assistant|>⟦\nA2<|user|>⟧"],
    "gpt-oss": [
        "<|start|>user<|message|>Q1<|end|><|start|>assistant⟦<|message|>A1<|return|>⟧",
        "<|start|>user<|message|>Q1<|end|><|start|>assistant<|message|>A1<|end|>"
        "<|start|>user<|message|>Q2<|end|><|start|>assistant⟦<|message|>A2<|return|>⟧",
    ],
    "cohere": [
        "<|user|>Q1<|over|><|assistant|>⟦A1<|said|><|over|>⟧<|user|>Q2<|over|><|assistant|>⟦A2<|said|><|over|>⟧"
    ],
    # The space before each answer is in the answer's first token.
    "vicuna": ["USER: Q1\nASSISTANT:⟦ A1</s>⟧", "USER: Q1\nASSISTANT: A1\nUSER: Q2\nASSISTANT:⟦ A2</s>⟧"],
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_answer_is_learnt_up_to_the_token_at_which_generation_stops(family):
    dataset = Conversations(save([TWO_TURNS]), tokenizer_of(family))
    assert marked(dataset) == EXPECTED[family]
    assert dataset.corpus.ids[-1] == turn_end_ids(tokenizer_of(family))[0]


TEXTS = st.lists(st.sampled_from(["x", "user", "assistant", " ", "\n", "é", "語", "😀"]), max_size=4).map(
    "".join
)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"deepseek"}))
@settings(max_examples=15)
@given(st.lists(st.tuples(TEXTS, TEXTS.filter(str.strip)), min_size=1, max_size=3))
def test_each_answer_follows_the_very_tokens_with_which_it_will_be_asked_for(family, turns):
    """The texts repeat each other and the template's own words, which would mislead a search for them."""
    tokenizer = tokenizer_of(family)
    messages = [message for question, answer in turns for message in (user(question), assistant(answer))]
    passages = ChatTemplate(tokenizer, {}, 2048, learns_empty=False).passages(Dialogue(messages))
    contexts = [
        ids[:start].tolist()
        for ids, is_learnt in tokenize(tokenizer, passages)
        for start in range(1, len(ids))
        if is_learnt[start] and not is_learnt[start - 1]
    ]
    assert contexts == [prompt_tokens(tokenizer, messages[:end]) for end in range(1, len(messages), 2)]


def test_a_published_tokenizer_gives_the_tokens_of_its_own_template():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    dataset = Conversations(save([TWO_TURNS]), tokenizer)
    whole = tokenizer.apply_chat_template(TWO_TURNS["messages"], return_dict=False)
    assert dataset.corpus.ids.tolist() == whole[:-1]  # The last is a line end, which nothing is learnt from.
    # Its end token is also its padding token, and is learnt all the same.
    labels = dataset.collate([dataset[0]])["labels"]
    assert tokenizer.decode(labels[labels != -100]) == "A1<|im_end|>A2<|im_end|>"


def test_a_tokenizer_without_offsets_gives_the_same_masks():
    tokenizer = ByT5Tokenizer(chat_template=FAMILIES["mistral"][1])
    assert learnt_parts(marked(Conversations(save([TWO_TURNS]), tokenizer))) == [[" A1</s>", " A2</s>"]]


def test_generation_marks_in_a_template_change_nothing():
    tokenizer = new_tokenizer("mistral")
    tokenizer.chat_template = tokenizer.chat_template.replace(
        " {{ m.content }}</s>", "{% generation %} {{ m.content }}{% endgeneration %}</s>"
    )
    assert marked(Conversations(save([TWO_TURNS]), tokenizer)) == EXPECTED["mistral"]


def test_the_reasoning_of_every_turn_is_learnt_and_is_not_shown_to_later_turns(caplog):
    messages = [user("Q1"), assistant("A1", reasoning_content="R1"), user("Q2")]
    texts = seen({"messages": [*messages, assistant("A2", reasoning_content="R2")]}, "qwen")
    assert learnt_parts(texts) == [["<think>R1</think>A1<|im_end|>"], ["<think>R2</think>A2<|im_end|>"]]
    assert "R1" not in texts[1]
    assert "1 of 1 rows is learnt turn by turn" in caplog.text and "without" not in caplog.text


def test_reasoning_is_learnt_even_if_the_template_drops_it_from_the_last_answer():
    row = {"messages": [user("Q1"), assistant("<think>R1</think>A1"), user("Q2"), assistant("A2")]}
    assert seen(row, "deepseek") == [
        "<s><|user|>Q1<|assistant|><think>⟦R1</think>A1</s>⟧",
        "<s><|user|>Q1<|assistant|>A1</s><|user|>Q2<|assistant|>⟦A2</s>⟧",
    ]


def test_the_variables_of_the_template_come_from_the_dataset_and_from_the_row():
    row, without_thinking = {"prompt": "Q", "completion": "A"}, {"enable_thinking": False}
    assert learnt_parts(seen(row, "qwen", template_args=without_thinking)) == [["A<|im_end|>"]]
    assert learnt_parts(seen(row | {"chat_template_kwargs": without_thinking}, "qwen")) == [["A<|im_end|>"]]


def test_a_system_text_that_is_written_only_before_an_open_turn_comes_before_each_answer():
    assert seen({"messages": [system("S"), *TWO_TURNS["messages"]]}, "mistral") == [
        "<s>[INST] S: Q1[/INST]⟦ A1</s>⟧",
        "<s>[INST] Q1[/INST] A1</s>[INST] S: Q2[/INST]⟦ A2</s>⟧",
    ]


CALL = '{"name": "look", "arguments": {"at": "é"}}'


@pytest.mark.parametrize("arguments", [{"at": "é"}, '{"at": "\\u00e9"}'], ids=["dict", "text"])
@pytest.mark.parametrize(
    ("family", "parts"),
    [
        ("llama", [f"{CALL}<|eom|>", "A<|eot|>"]),
        ("qwen", [f"<think></think><call>{CALL}</call><|im_end|>", "<think></think>A<|im_end|>"]),
        ("deepseek", ['look {"at": "é"}</s>', "A</s>"]),
        ("glm", [f"\n{CALL}<|tool|>", "\nA<|user|>"]),
    ],
)
def test_a_tool_call_is_learnt_and_its_result_is_not(family, parts, arguments):
    messages = [user("Q"), calling(arguments), {"role": "tool", "content": 'a "result"'}, assistant("A")]
    texts = seen({"messages": messages, "tools": TOOLS}, family)
    assert learnt_parts(texts) == [parts] and "result" in texts[0]


@pytest.mark.parametrize(
    ("family", "messages", "problem"),
    [
        ("smollm", [user("Q"), calling({})], "does not write the call of `look`"),
        (
            "phi",
            [user("Q"), {"role": "tool", "content": "7"}, assistant("A")],
            "not write the `tool` message",
        ),
        ("gemma", [system("S"), user("Q"), assistant("A")], "no system role"),
        ("none", [user("Q"), assistant("A")], "has no chat template"),
    ],
)
def test_a_row_that_the_template_cannot_write_is_refused(family, messages, problem):
    with pytest.raises(InputError, match=f"train.jsonl:1: .*{problem}"):
        seen({"messages": messages}, family)


def test_tools_and_reasoning_that_the_template_ignores_are_counted(caplog):
    seen({"messages": [user("Q"), assistant("A", reasoning_content="Hm")], "tools": TOOLS})
    assert "1 of 1 rows is learnt without the `tools`" in caplog.text
    assert "1 of 1 rows is learnt without the reasoning" in caplog.text


def test_only_the_answers_that_are_meant_to_be_learnt_are():
    history = [assistant("Hello"), user("Q1"), assistant("bad", weight=0), user("Q2"), assistant("A2")]
    assert learnt_parts(seen({"messages": [*history, user("Bye")]})) == [["A2<|im_end|>"]]
    row = {"prompt": [*history, user("Q3")], "completion": [assistant("A3")]}
    assert learnt_parts(seen(row)) == [["A3<|im_end|>"]]


@pytest.mark.parametrize(
    ("row", "family", "text"),
    [
        ({"text": "Once"}, "llama", "<s>⟦Once</s>⟧"),
        ({"text": "<s>Once</s>"}, "llama", "<s>⟦Once</s>⟧"),
        ({"prompt": "Q: ", "completion": "A"}, "none", "<s>Q:⟦ A</s>⟧"),
        ({"prompt": "<s>Q", "completion": "B</s>"}, "none", "<s>Q⟦B</s>⟧"),
        ({"prompt": "Q", "completion": "A</s>"}, "mistral", "<s>[INST] Q[/INST]⟦ A</s>⟧"),
    ],
)
def test_the_start_token_and_the_end_token_come_once(row, family, text):
    assert seen(row, family) == [text]


def test_a_prompt_that_is_in_the_template_already_does_not_get_it_twice():
    row = {"prompt": "<s>[INST] Q[/INST]", "completion": " A"}
    with pytest.raises(InputError, match="already; set `template: false`"):
        seen(row, "mistral")
    assert seen(row, "mistral", template=False) == ["<s>[INST] Q[/INST]⟦ A</s>⟧"]


def test_the_tokens_do_not_depend_on_the_day():
    tokenizer = new_tokenizer("mistral")
    tokenizer.chat_template = "{{ strftime_now('%d %b %Y') }}" + tokenizer.chat_template
    assert datetime.now().strftime("%d %b %Y") in tokenizer.decode(prompt_tokens(tokenizer, "Q"))
    assert marked(Conversations(save([TWO_TURNS]), tokenizer))[0].startswith("01 Jan 2026<s>")


HISTORY = [user("Q1"), assistant("A1"), user("Q2")]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": [assistant("Ay")], "rejected": [assistant("An")]},
        {"prompt": HISTORY, "chosen": "Ay", "rejected": "An"},
        {"chosen": [*HISTORY, assistant("Ay")], "rejected": [*HISTORY, assistant("An")]},
        {"prompt": "Q1", "chosen": [*HISTORY, assistant("Ay")], "rejected": [*HISTORY, assistant("An")]},
        {"prompt": HISTORY, "chosen": [*HISTORY, assistant("Ay")], "rejected": [*HISTORY, assistant("An")]},
    ],
)
def test_a_pair_is_learnt_from_its_last_answers_however_its_prompt_is_given(row):
    prompt = "<s>[INST] Q1[/INST] A1</s>[INST] Q2[/INST]"
    assert seen(row, "mistral", Preferences) == [f"{prompt}⟦ Ay</s>⟧", f"{prompt}⟦ An</s>⟧"]


def test_a_pair_of_texts_has_a_prompt_or_parts_at_a_word():
    row = {"system": "S", "prompt": "Q", "chosen": "A", "rejected": ""}
    prompt = "<s>[INST] S: Q[/INST]"
    assert seen(row, "mistral", Preferences) == [f"{prompt}⟦ A</s>⟧", f"{prompt}⟦ </s>⟧"]
    row = {"chosen": "The sky is blue", "rejected": "The sky is black"}
    assert seen(row, "mistral", Preferences) == ["<s>The sky is⟦ blue</s>⟧", "<s>The sky is⟦ black</s>⟧"]
