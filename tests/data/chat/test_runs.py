"""Chat data in the commands. tests/chat has the recipes' kills, and their runs on two processes."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest

from concern.errors import InputError
from tests.chat.tiny import inputs, write_data, write_model
from tests.data.chat.support import assistant, save, user
from tests.support import AUTO, assert_same_run, command, resumed_at, train


@pytest.fixture(autouse=True)
def files(empty_folder):
    write_model()
    write_data()


class StopAtThree:
    def after_step(self, trainer):
        if trainer.step == 3:
            os.kill(os.getpid(), signal.SIGUSR1)


def test_the_check_shows_a_pair_as_the_model_sees_it_and_counts_the_pairs_that_are_in_training():
    first = {"prompt": [user("w1"), assistant("w2"), user("w3")], "chosen": "w4 w5", "rejected": "w6"}
    others = [{"prompt": f"w{number}", "chosen": "w0", "rejected": "w1"} for number in range(5)]
    save([first, *others[:3]], "dpo_train.jsonl")
    save(others, "dpo_dev.jsonl")
    lines = command("check", "dpo", "--data", *inputs("dpo")).stdout.splitlines()
    prompt = "  | <user> w1 <end> <assistant> w2 <end> <user> w3 <end> <assistant>"
    assert lines[3:7] == ["  chosen:", f"{prompt}⟦ w4 w5 <end>⟧", "  rejected:", f"{prompt}⟦ w6 <end>⟧"]
    assert lines[-1] == "validation.dev: 3 of its 5 samples are in the training data"


def test_a_bad_row_stops_training_before_a_run_is_made():
    save([{"text": "w1"}, {"txt": "w1"}], "sft_dev.jsonl")
    with pytest.raises(InputError, match=r"sft_dev\.jsonl:2: the row has `txt`"):
        train(*inputs("sft"), file="sft")
    assert not list(Path().glob("workspace/*/*"))


def test_a_run_on_one_file_resumes_exactly_without_the_cache_and_with_workers():
    arguments = "path: json, data_files: sft_train.jsonl, split: train, cache_dir: hub"
    source = f"{{class: datasets.load_dataset, {arguments}}}"
    spans = ["chats.span=[0, 0.8]", "validation.data_loaders.dev.dataset.span=[0.8, 1]"]
    settings = [*inputs("sft"), *spans, f"inputs.train={source}", "inputs.dev=sft_train.jsonl"]
    settings += ["train.epochs=2", "validation.visualize=false"]
    straight = train(*settings, "name=straight", file="sft")
    assert '"in_training": {"count": 0, "exact": true}' in json.dumps(
        json.loads((straight.folder / "run.json").read_text())
    )
    assert train(*settings, f"hooks=[{__name__}.StopAtThree]", file="sft").step == 3
    shutil.rmtree("cache")
    resumed = train(*settings, AUTO, "train.data_loader.num_workers=1", file="sft")
    assert resumed_at(resumed.folder) == [3]
    assert_same_run(straight.folder, resumed.folder)
