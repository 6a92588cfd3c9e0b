"""YAML, JSON and TOML, as people save them, and the schema for editors."""

import json
from pathlib import Path

import jsonschema
import pytest
import tomli_w
import yaml
from hypothesis import given
from hypothesis import strategies as st

import labrig
from tests.support import FIXTURES, ROOT, command, only_mistake, write

POINTS = yaml.safe_load((FIXTURES / "points.yaml").read_text())
TEXTS = {
    "yaml": yaml.safe_dump(POINTS),
    "json": json.dumps(POINTS, indent="\t"),
    "toml": tomli_w.dumps(POINTS),
}


@pytest.mark.parametrize("kind", TEXTS)
@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_every_format_and_way_of_saving_gives_the_same_experiment(project, kind, encoding, newline):
    file = Path(f"données [*] 1.{kind.upper()}")
    file.write_text(f"\n{TEXTS[kind]}  \n\n", encoding, newline=newline)
    assert labrig.load(file, ["name=points"]).config == labrig.load("points.yaml").config


def test_another_encoding_is_a_located_mistake(project):
    Path("old.yaml").write_bytes("import: [points.yaml]\n# café".encode("latin-1"))
    assert "old.yaml:2:6: the file is not UTF-8" in only_mistake("old.yaml")


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.json", '{"import": ["points.yaml"],\n "train": {"epochs": "x"}}', "a.json:2:22: train.epochs"),
        ("a.json", '{"import": "points.yaml", "seed": 1,\n "seed": 2}', "twice, on lines 1 and 2"),
        ("a.json", '{"seed": 1,\n oops}', "a.json:2:2: this is not valid JSON"),
        ("a.json", "[" * 100_000, "64 deep"),
        ("a.toml", 'import = "points.yaml"\n[train] # epochs\ndata_loader.batchsize = 2', "a.toml:3:13"),
        (
            "a.toml",
            'import = "points.yaml"\n[[hooks]]\nclass = "Interrupt"\n[[hooks]]\nclass = "X"',
            "a.toml:5:9",
        ),
        ("a.toml", "seed = 1\n\nseed = 2", "twice, on lines 1 and 3"),
        ("a.toml", "[train]\nepochs = 1\n[train]\nsteps = 2", "twice, on lines 1 and 3"),
        ("a.toml", "seed = 1\ntag = oops", "a.toml:2:7: this is not valid TOML"),
        ("a.toml", "a" + ".a" * 100_000 + " = 1", "64 deep"),
    ],
    ids=lambda value: value[:20],
)
def test_mistakes_in_json_and_toml_are_located(project, name, text, expected):
    assert expected in only_mistake(write(name, text))


@given(
    st.sampled_from(["json", "toml"]),
    st.integers(0, 10**4),
    st.integers(0, 9),
    st.text("[]{}\"',.=:#\\\n a1", max_size=4),
)
def test_no_mutation_of_json_or_toml_ends_in_a_traceback(project, kind, place, length, insert):
    text, place = TEXTS[kind], place % len(TEXTS[kind])
    try:
        assert labrig.load(write(f"a.{kind}", text[:place] + insert + text[place + length :])).config
    except labrig.InputError as error:
        assert f"a.{kind}:" in str(error)


def test_the_schema_accepts_the_recipes_and_refuses_misspelt_keys(project):
    schema = json.loads(command("schema", "-c", "points.yaml").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    validator = jsonschema.Draft7Validator(schema)
    for file in [
        *(ROOT / "experiments").glob("*.yaml"),
        ROOT / "labrig/template/experiment.yaml",
        Path("points.yaml"),
    ]:
        validator.validate(yaml.safe_load(file.read_text()))
    text = (ROOT / "experiments/quickstart.yaml").read_text()
    for key in [
        "logger",
        "epochs",
        "batch_size",
        "lr",
        "page_size",
        "shrink_ratio",
        "inner_channels",
        "keep_last",
    ]:
        assert not validator.is_valid(yaml.safe_load(text.replace(f"{key}:", f"{key}x:"))), key
    assert not validator.is_valid(yaml.safe_load(TEXTS["yaml"].replace("width", "widht")))
