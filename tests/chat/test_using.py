"""Scoring, asking and exporting the runs of the recipes `sft` and `dpo`."""

import json
import re
import shlex
from pathlib import Path

import pytest

import labrig
from tests.chat import tiny
from tests.inference.support import labrig_, records
from tests.support import ROOT, write
from tests.test_examples import fenced_blocks

pytestmark = [pytest.mark.xdist_group("hub"), pytest.mark.usefixtures("project", "shared_process")]

ANSWERS = {"w1": "w11 w12", "w2 w3": "w13", "w4 w5 w6": "w14 w15 w16", "w7": "w17"}
SHORT = "chats.row_length=32", "structure.representer.max_new_tokens=6", "validation.interval=1 times"
LEARNING = "train.epochs=40", "train.scheduler.optimizer_args.lr=0.02", "logger.writers=[]"
# `mood` stands for a variable such as `enable_thinking`.
MOODY = "{{ mood }} " + tiny.TEMPLATE


def write_rows(name, rows):
    return write(name, "".join(json.dumps(row) + "\n" for row in rows))


def turns(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def train(recipe, rows, *overrides, model="base"):
    files = [f"inputs.{name}={write_rows(f'{recipe}.jsonl', rows)}" for name in ("train", "dev")]
    return labrig.load(recipe, [f"inputs.model={model}", *files, *SHORT, *overrides]).train()


def taught(*overrides, **settings):
    """Return a run that has learnt ANSWERS by heart."""
    tiny.write_model(**settings)
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in ANSWERS.items()]
    return train("sft", rows, *LEARNING, *overrides)


def printed(capsys, *words):
    capsys.readouterr()
    labrig_(*words)
    return [line.strip() for line in capsys.readouterr().out.splitlines()]


def pipeline_answers(folder, **settings):
    import transformers

    chat = transformers.pipeline("text-generation", folder, **settings)
    return [chat(turns(prompt))[0]["generated_text"][-1]["content"].strip() for prompt in ANSWERS]


def test_the_example_of_the_page_ends_with_the_same_answer_from_the_run_and_the_folder(monkeypatch, capsys):
    example = (ROOT / "docs/chat.md").read_text(encoding="utf-8").split("\n## ")[1]
    conversations, pairs, commands, script = (text for _, text in fenced_blocks(example))
    words = re.sub(r'["{}\[\]]', " ", conversations + pairs).split()
    monkeypatch.setattr(tiny, "WORDS", sorted(set(words)))
    tiny.write_model(
        "HuggingFaceTB/SmolLM2-135M-Instruct", num_hidden_layers=1
    )  # A folder wins over the hub.
    for name in ("train", "dev", "pairs", "dev_pairs"):
        write(f"{name}.jsonl", pairs if "pairs" in name else conversations)
    for line in commands.splitlines():
        words = shlex.split(line)[1:]
        answer = printed(capsys, *words, *([*SHORT, *LEARNING] if "sft" in words else []))
    exec(script)
    assert answer == [capsys.readouterr().out.strip()] == ["At nine, every day."]


def test_only_the_last_answer_of_a_conversation_is_generated_however_the_rows_are_batched(capsys):
    run = taught().folder
    rows = [{"messages": turns(prompt, answer)} for prompt, answer in ANSWERS.items()]
    rows += [{"messages": turns("w8", "w9", "w1", "w20")}, {"text": "w1 w2 w3"}]
    rows += [{"prompt": "w1", "completion": "w11 " * 40}]  # This is cut, and so is not scored.
    dataset = "validation.data_loaders.dev.dataset"
    dev = f"{dataset}.source={write_rows('more.jsonl', rows)}"
    for batching in ([f"{dataset}.pack=false", f"{dataset}.max_length=32", "-b", 3], ["-b", 1], ["-b", 4]):
        lines = printed(capsys, "eval", run, dev, "structure.measurer=ExactMatch", "--json", *batching)
        assert json.loads("".join(lines))["dev"]["exact_match"] == 4 / 5


@pytest.mark.parametrize("base", ["inputs.bits=4", "inputs.tuning=^full"])
def test_the_folder_of_dpo_on_an_sft_run_gives_the_answers_of_both(base):
    pairs = [{"prompt": prompt, "chosen": answer, "rejected": "w30"} for prompt, answer in ANSWERS.items()]
    pairs[0] |= {"chosen": "w11", "rejected": "w11 w12"}
    sft = taught(base)
    harder = "train.epochs=12", "train.scheduler.optimizer_args.lr=0.003", "structure.measurer=ExactMatch"
    dpo = train("dpo", pairs, base, *harder, model=sft.folder)
    labrig_("predict", dpo.folder, "--data", "dev")
    answers = [record["answer"].strip() for record in records()]
    assert answers[0] != ANSWERS["w1"] and answers[1:] == list(ANSWERS.values())[1:]
    assert dpo.scores["dev"]["exact_match"] == (3 + (answers[0] == "w11")) / 4
    labrig_("export", dpo.folder, "--merge", "-o", "merged")
    assert pipeline_answers("merged") == answers


def test_the_template_its_variables_and_its_end_token_reach_the_prompt_and_the_folder(capsys):
    import transformers

    template = f"tokenizer.chat_template={json.dumps(MOODY)}"
    run = taught(
        template, "tokenizer.eos_token=<pad>", "chats.template_args={mood: w39}", eos_token_id=0
    ).folder
    assert printed(capsys, "predict", run, "--prompt", "w1", "--prompt", "w7") == ["w11 w12", "w17"]
    assert labrig.Chat(run).answer(turns("w1")).prompt == "w39 <user> w1 <end> <assistant>"
    labrig_("export", run, "--merge")
    assert pipeline_answers("exported") == list(ANSWERS.values())
    tokenizer = transformers.AutoTokenizer.from_pretrained("exported")
    assert tokenizer.apply_chat_template(turns("w1"), tokenize=False) == "w39 <user> w1 <end>"
    assert tokenizer.apply_chat_template(turns("w1"), tokenize=False, mood="w2") == "w2 <user> w1 <end>"
    with pytest.raises(labrig.InputError, match="chat models are exported as a folder"):
        labrig_("export", run, "-o", "model.onnx")


def test_each_row_of_a_file_gets_its_line_and_a_bad_row_is_named():
    run = taught().folder
    rows = [
        {"prompt": "w4 w5 w6", "id": "first"},
        {"text": "w1 w2"},
        {"messages": turns("w1", "w39")},
        {"messages": turns("w7")},
        {"prompt": "w2 w3", "chosen": "w13", "rejected": "w30"},
    ]
    write_rows("rows.jsonl", rows)
    for size in (1, 3):
        labrig_("predict", run, "--data", "rows.jsonl", "-b", size, "--max-new-tokens", 3)
        assert records() == [
            {"index": 0, "id": "first", "answer": " w14 w15 w16", "is_cut": True},
            {"index": 1, "id": None, "skipped": "it has no prompt"},
            {"index": 2, "id": None, "answer": " w11 w12", "is_cut": False, "reference": "w39"},
            {"index": 3, "id": None, "answer": " w17", "is_cut": False},
            {"index": 4, "id": None, "answer": " w13", "is_cut": False, "reference": "w13"},
        ]
    write_rows("rows.jsonl", [*rows, {"question": "w1"}])
    with pytest.raises(labrig.InputError, match=r"rows.jsonl:6: the row has `question`"):
        labrig_("predict", run, "--data", "rows.jsonl")
    assert len(records()) == len(rows)
    with pytest.raises(labrig.InputError, match=r"would replace the rows in rows.jsonl"):
        labrig_("predict", run, "--data", "rows.jsonl", "-o", "./rows.jsonl")
    with pytest.raises(labrig.InputError, match="which is no character"):
        labrig_("predict", run, "--prompt", "\udcff")
    chat = labrig.Chat(run)
    assert chat.answer("w1", system="w2").prompt == "<unk> w2 <end> <user> w1 <end> <assistant>"
    with pytest.raises(labrig.InputError, match="the last message is the assistant's"):
        chat.answer(turns("w1", "w2"))


def test_a_run_without_the_template_is_asked_without_it():
    tiny.write_model()
    rows = [{"prompt": f"{prompt} w0", "completion": f" {answer}"} for prompt, answer in ANSWERS.items()]
    answer = labrig.Chat(train("sft", rows, *LEARNING, "chats.template=false").folder).answer("w1 w0")
    assert (answer.prompt, answer.text) == ("w1 w0", " w11 w12")


@pytest.mark.parametrize("base_end_token", [1, 0])
def test_the_adapter_of_dpo_is_exported_alone_and_ends_its_turns(base_end_token):
    sft = taught(eos_token_id=base_end_token)
    dpo = train("dpo", [{"prompt": "w1", "chosen": "w11 w12", "rejected": "w30"}], model=sft.folder)
    labrig_("export", dpo.folder)
    assert pipeline_answers("exported", do_sample=False) == list(ANSWERS.values())
    subfolders = [path.name[:5] for path in Path("exported").iterdir() if path.is_dir()]
    assert subfolders == ([] if base_end_token == 1 else ["base-"])


@pytest.mark.parametrize("recipe", ["sft", "dpo"])
def test_only_the_rows_in_a_loaders_span_are_answered(recipe):
    tiny.write_model()
    rows = [{"prompt": "w1", "completion": word} for word in tiny.WORDS[:12]]
    if recipe == "dpo":
        rows = [{"prompt": "w1", "chosen": row["completion"], "rejected": "w30"} for row in rows]
    spans = "chats.span=[0, 0.6]", "validation.data_loaders.dev.dataset.span=[0.6, 1]"
    run = train(recipe, rows, *spans, "train.epochs=1", "validation.max_pictures=12").folder
    scored = {file.read_text().split()[-1] for file in run.glob("visualize/*/*.txt")}
    labrig_("predict", run, "--data", "dev")
    assert 0 < len(scored) == len(records()) < len(rows)
    assert {record["reference"] for record in records()} == scored
