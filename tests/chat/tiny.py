"""A tiny random chat model in a folder, and files of conversations and preferences for it."""

import json
import random
from pathlib import Path

WORDS = [f"w{number}" for number in range(40)]
SPECIAL = ["<pad>", "<end>", "<user>", "<assistant>", "<unk>"]
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def write_model(folder="base", family="llama", **settings):
    import tokenizers
    import torch
    import transformers

    vocabulary = {word: number for number, word in enumerate(SPECIAL + WORDS)}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>", chat_template=TEMPLATE
    )
    tokenizer.add_tokens(SPECIAL, special_tokens=True)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(vocabulary), "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | {"initializer_range": 0.1} | settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def write_data(counts=(("train", 40), ("dev", 11))):
    """Write `sft_NAME.jsonl` and `dpo_NAME.jsonl`. Good answers use the first words, bad ones the last."""
    rng = random.Random(0)

    def turn(role, words):
        return {"role": role, "content": " ".join(rng.choices(words, k=rng.randint(1, 9)))}

    def conversation():
        turns = [(turn("user", WORDS), turn("assistant", WORDS[:10])) for _ in range(rng.randint(1, 2))]
        return {"messages": [message for pair in turns for message in pair]}

    def preference():
        answers = {"chosen": [turn("assistant", WORDS[:10])], "rejected": [turn("assistant", WORDS[-10:])]}
        return {"prompt": [turn("user", WORDS)]} | answers

    for recipe, make_row in (("sft", conversation), ("dpo", preference)):
        for name, count in counts:
            text = "".join(json.dumps(make_row()) + "\n" for _ in range(count))
            Path(f"{recipe}_{name}.jsonl").write_text(text)


def inputs(recipe, model="base"):
    """Return the overrides that give a recipe these files, in several short rows."""
    files = [f"inputs.{name}={recipe}_{name}.jsonl" for name in ("train", "dev")]
    return [f"inputs.model={model}", *files, "chats.row_length=96"]
