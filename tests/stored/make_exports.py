"""Makes the files in exports/ with commit 3bf8ae8, and notes what that commit predicted with them.

    mkdir /tmp/release && git archive 3bf8ae8 | tar -x -C /tmp/release
    python tests/stored/make_exports.py /tmp/release

It reads rows.py and the experiment files in exports/, and replaces the rest of that folder. It works in
/tmp/exports, which must not exist. A checkpoint records the paths of its data, and a .pt2 file those of the
code that it traced, so labrig and torch are imported through links in that folder.

As with make_format_1.py, never make the files again with later code.
"""

import gzip
import json
import os
import shutil
import sys
import sysconfig
from contextlib import chdir
from pathlib import Path

STORED = Path(__file__).resolve().with_name("exports")
PROJECT = Path("/tmp/exports")
TEXT = "to be or not to be " * 12
EXPERIMENTS = ("general", "classifier", "bytes", "reader", "lora")
EXPORTS = [
    *(f"general.yaml -o general.{suffix}" for suffix in ("onnx", "pt2", "safetensors")),
    *(f"classifier.yaml -o classifier.{suffix}" for suffix in ("onnx", "safetensors")),
    *(f"bytes.yaml -o bytes.{suffix}" for suffix in ("onnx", "safetensors")),
    *(f"reader.yaml -o reader.{suffix}" for suffix in ("onnx", "safetensors")),
    *(f"detector.checkpoint -o detector.{suffix}" for suffix in ("onnx", "pt2", "safetensors")),
    "detector.yaml --resume detector.checkpoint --int8 -o detector_int8.onnx",
    "lora.yaml -o adapter",
]
WEIGHTS = ("checkpoint", "onnx", "safetensors")
PROMPT = "--length 12 --temperature 0"
RECORDS = [
    *(f"general.yaml --data dev --resume general.{suffix}" for suffix in WEIGHTS),
    *(f"classifier.yaml page.png colours/red/0.png --resume classifier.{suffix}" for suffix in WEIGHTS),
    *(f"bytes.yaml not {PROMPT} --resume bytes.{suffix}" for suffix in WEIGHTS),
    *(f"reader.yaml line.png --resume reader.{suffix}" for suffix in WEIGHTS),
    "reader.yaml --data dev --resume reader.onnx",
    "reader.onnx line.png",
    "reader.checkpoint line.png",
    "detector.yaml --data unseen --resume detector.onnx",
    "lora.yaml not --length 4 --temperature 0 --resume lora.checkpoint",
]
PAGES = [
    "detector.onnx page.png",
    "detector.safetensors page.png",
    "detector_int8.onnx page.png",
    "detector.onnx page.png --recognizer reader.onnx --no-turn",
]


def write_inputs():
    """Write the images, the text and the base model that the experiments read."""
    import cv2
    import numpy as np
    import tokenizers
    import torch
    import transformers

    from data.recognition.rendered import RenderedLines

    Path("text.txt").write_text(TEXT)
    rng = np.random.default_rng(0)
    for name, channel in (("blue", 0), ("red", 2)):
        Path("colours", name).mkdir(parents=True)
        image = rng.integers(100, size=(10, 12, 3), dtype=np.uint8)
        image[..., channel] += 150
        cv2.imwrite(f"colours/{name}/0.png", image)
    cv2.imwrite("line.png", RenderedLines(1, Path("text.txt"), made_up=0)[0]["image"])
    detector = STORED.with_name("format_1") / "detector"
    shutil.copy(detector.with_suffix(".yaml"), ".")
    shutil.copy(detector / "page.png", ".")
    shutil.copy(detector / "checkpoint", "detector.checkpoint")

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=4, n_embd=8, n_layer=1, n_head=2, n_positions=8)
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt")
    vocabulary = {word: number for number, word in enumerate(("to", "be", "or", "not"))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "to"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("gpt")


def labrig(line):
    from labrig.cli import run

    assert run(line.split(), None) == 0


def make_files():
    """Train and export each model, and write what `predict` gives with each file to answers.json."""
    write_inputs()
    for name in EXPERIMENTS:
        labrig(f"train {name}.yaml")
        shutil.copy(f"workspace/{name}/version_0/model/final", f"{name}.checkpoint")
    for line in EXPORTS:
        labrig(f"export {line}")
    program = Path("detector.pt2")  # Its graph is a megabyte of JSON.
    Path("detector.pt2.gz").write_bytes(gzip.compress(program.read_bytes(), mtime=0))
    program.unlink()
    answers = {"records": {}, "pages": {}}
    for line in RECORDS:
        labrig(f"predict {line} -o scratch/records.jsonl")
        rows = Path("scratch/records.jsonl").read_text().splitlines()
        answers["records"][line] = [json.loads(row) for row in rows]
    for line in PAGES:
        labrig(f"predict {line} --json --result-dir scratch")
        answers["pages"][line] = json.loads(Path("scratch/res_page.json").read_text())["regions"]
    sections = []
    for kind, results in answers.items():
        rows = ",\n".join(f"  {json.dumps(line)}: {json.dumps(result)}" for line, result in results.items())
        sections.append(f' "{kind}": {{\n{rows}\n }}')
    Path("answers.json").write_text("{\n" + ",\n".join(sections) + "\n}\n")


def main(release):
    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1")
    PROJECT.mkdir()
    try:
        (PROJECT / "checkout").symlink_to(release)
        (PROJECT / "libraries").mkdir()
        (PROJECT / "libraries/torch").symlink_to(Path(sysconfig.get_path("purelib"), "torch"))
        sys.path[:0] = [str(PROJECT / "checkout"), str(PROJECT / "libraries")]
        for file in (STORED / "rows.py", *STORED.glob("*.yaml")):
            shutil.copy(file, PROJECT)
        with chdir(PROJECT):
            make_files()
        in_format_1 = ("detector.yaml", "detector.checkpoint", "page.png")
        left_out = ("checkout", "libraries", "workspace", "scratch", "__pycache__", "README.md", *in_format_1)
        shutil.copytree(PROJECT, STORED, ignore=shutil.ignore_patterns(*left_out), dirs_exist_ok=True)
    finally:
        shutil.rmtree(PROJECT)
    for file in filter(Path.is_file, STORED.rglob("*")):
        for place in (release, STORED, Path(sys.prefix)):
            assert bytes(place) not in file.read_bytes(), f"{file} names {place}"


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
