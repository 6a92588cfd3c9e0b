"""What is said about a wrong file."""

import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import labrig
from experiment.config import ExperimentConfig
from tests.support import ROOT, add_parts, command, mistakes, only_mistake, variant, write


def test_eight_mistakes_in_two_imports_and_an_override_are_told_at_once(project):
    write(
        "data.yaml",
        """
        package: [./parts.py]
        define:
          - {name: points, class: Pionts, size: 160}
          - {name: held_out, class: Points}
        validation:
          data_loaders:
            dev: {dataset: ^held_out, batch_size: 0}
            test: {dataset: NormalizeImage}
    """,
    )
    write(
        "model.yaml",
        """
        structure:
          builder:
            model: {class: Net, widht: 32}
        train:
          data_loader: {dataset: ^point}
          scheduler: {optimizer: SGD}
          epochs: 3
          epochs: 4
    """,
    )
    write("main.yaml", "import: [data.yaml, model.yaml]")
    done = command("check", "main.yaml", "train.scheduler.optimizer_args.lr=fast", status=2)
    heading, *told = done.stderr.strip().split("\n\n")
    expected = [
        ("data.yaml:3:27: points: unknown class `Pionts`", "did you mean `Points`?"),
        ("data.yaml:4:29: held_out: Points needs `size`", "add `size`: a whole number"),
        ("data.yaml:7:43: validation.data_loaders.dev.batch_size: expected a whole number", "give"),
        (
            "data.yaml:8:21: validation.data_loaders.test.dataset: expected a dataset, but NormalizeImage "
            "is a process",
            "Points",
        ),
        ("model.yaml:3:25: structure.builder.model.widht: unknown key", "did you mean `width`?"),
        (
            "model.yaml:5:26: train.data_loader.dataset: nothing is defined as `point`",
            "did you mean `points`?",
        ),
        ("model.yaml:8:3: train.epochs: `epochs` is written twice, on lines 7 and 8", "keep one"),
        ("override: train.scheduler.optimizer_args.lr: expected a number (at least 0), found `fast`", "give"),
    ]
    assert heading == "error: the experiment has 8 mistakes"
    for text, (start, fix) in zip(told, expected, strict=True):
        first, source, caret, last = text.splitlines()
        assert first.startswith(start)
        assert fix in last
        if place := re.match(r"(\S+):(\d+):(\d+)", first):
            assert source.partition("| ")[2] == Path(place[1]).read_text().splitlines()[int(place[2]) - 1]
            assert len(caret.partition("| ")[2]) == int(place[3])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: {scheduler: {optimizer_args: {momentun: 1}}}", "did you mean `momentum`"),
        ("train: {scheduler: {optimizer_args: {params: 1}}}", "labrig supplies `params`"),
        ("train: {scheduler: {optimizer: Adamw}}", "did you mean `AdamW`"),
        ("train: {epochs: 2, steps: 3}", "`steps` clashes with `epochs`"),
        ("train: {epochs: 2.5}", "expected a whole number"),
        ("train: {epochs: true}", "expected a whole number"),
        ("train: {data_loader: {dataset: points}}", "write `^points`"),
        ("train: {data_loader: {dataset: null}}", "needs `dataset`"),
        ("train: {data_loader: {dataset: {base: pionts}}}", "did you mean `points`"),
        ("train: {model_saver: {mode: mx}}", "did you mean `max`"),
        ("train: {model_saver: {dir_path: ../out}}", "inside the run folder"),
        ("validation: {interval: 3 weeks}", "`2 epochs`"),
        ("validation: {visualize: true}", "add `structure.visualizer`"),
        (
            "structure: {measurer: ^points}",
            "variant.yaml:2:23: structure.measurer: expected a measurer, but Points is a dataset",
        ),
        ("structure: {representer: {clas: Net}}", "did you mean `class`"),
        ("structure: {builder: {model: {class: torch.nn.Linaer}}}", "did you mean `torch.nn.Linear`"),
        ("structure: {builder: {model: torch.nn.Flatten}}", "add a `loss`"),
        (
            "structure: {builder: {loss: MSELoss, model: torch.nn.ReLU, model_args: {inplace: 3}}}",
            "model_args.inplace: expected true",
        ),
        ("hooks: [Accuracy]", "expected a hook, but Accuracy is a measurer"),
        ("hooks: Interrupt", "write a list in brackets"),
        ("trainer: Net", "derive Net from Trainer"),
        ("name: ../up", "it names a folder"),
        ("validation:", "is left empty"),
        ("validation: {data_loaders: {deb: {batch_size: 3}}}", "did you mean `dev`"),
        ("train: {batch_size: 3}", "did you mean `train.data_loader.batch_size`"),
        ("lr: 3", "did you mean `train.scheduler.optimizer_args.lr`"),
        ("train.epochs: 3", "nest the keys"),
        ("points: {size: 3}", "{name: points, base: points"),
        ("train:\n  epochs:3", "put a space after the colon"),
        ("train: {clip_norm: None}", "write `null`"),
        ("train: {scheduler: {learning_rate: StepLR}}", "StepLR needs `step_size`"),
        ("train: {scheduler: {learning_rate: {class: StepLR, step_size: 1, interval: x}}}", "`step`"),
        ("train: {scheduler: {learning_rate: {class: WarmupLR, origin_lr: StepLR}}}", "SequentialLR"),
        (
            "train: {scheduler: {learning_rate: {class: ChainedScheduler, schedulers: [MultiStepLR]}}}",
            "write `torch.optim.lr_scheduler.MultiStepLR`",
        ),
        ("train: {scheduler: {parts: {a: {optimizer: SGD}}}}", "needs `parameters`"),
        ("train: {scheduler: {parts: {a: {parameters: [last]}}}}", "needs `optimizer`"),
        ("train: {unfreeze: {first: 10min}}", "write a number of steps"),
        ("train: {scheduler: {optimizer: Adam, optimizer_args: {betas: [0.9, 2]}}}", "betas.1: expected"),
        ("structure: {builder: {model: nn.GELU}}", "did you mean `torch.nn.GELU`"),
        ("seed: ${HOME}", "${env:HOME}"),
        ("trian: {}", "did you mean `train`"),
        ("train: {channels_last: true}", "move `channels_last` to the top level"),
        ("package: [./prats.py]", "did you mean `parts.py`"),
        ("seed: ${train.epoch}", "did you mean `epochs`"),
        ("seed: ${env:LABRIG_UNSET}", "`LABRIG_UNSET` is not set"),
        ("seed: !!python/object/apply:os.getpid []", "tag `!!python/object/apply:os.getpid` is not allowed"),
        ("seed: *nowhere", "no anchor `&nowhere`"),
        ("train:\n\tepochs: 2", "variant.yaml:3:1: YAML does not allow a tab"),
        ("train: {epochs: 2\nseed: 1", "opened on line 2"),
        ("seed: 1\n---\nseed: 2", "a second document"),
        ("seed: \x07", "variant.yaml:2:7: YAML does not allow this character"),
        ("tag: ${name}\nname: ${tag}", "cycle: tag → name → tag"),
        ("cmd: {a: '${cmd}'}", "cycle: cmd → cmd.a → cmd"),
        ("define: [{name: a, base: b}, {name: b, base: a}]", "cycle: a → b → a"),
        ("define: [{name: a, x: ^b}, {name: b, x: ^a}]\ncmd: ^a", "cycle: a → b → a"),
    ],
)
def test_one_mistake_gives_one_message(project, text, expected):
    assert expected in only_mistake(variant(text))


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train_data.processes.9.size=[1,1]", "the list has only 6 items"),
        ("train_data.processes.RandomWindo.size=[1,1]", "did you mean `RandomWindow`"),
        ("train_data.processes.1.size=[320]", "expected a list of 2"),
        ("train_data.processes.0.augmenter_args=[[Fliplr, 2]]", "augmenter_args.0.1: expected a number"),
        ("train_data.processes.0.augmenter_args=[{cls: Affine, rotat: 2}]", "did you mean `rotate`"),
        ("structure.builder.model.backbone=SegDetector", "expected a backbone, but SegDetector is a decoder"),
        ("train_dta.size=3", "did you mean `train_data`"),
        ("train.epochs=", "an override is `path=value`"),
        ("epochs", "an override is `path=value`"),
    ],
)
def test_a_wrong_override(override, expected):
    assert expected in only_mistake("quickstart", override)


def test_a_wrong_value_is_traced_through_imports_base_and_anchors(project):
    variant("define:\n  - {name: bad, class: Points, size: &size many}\nseed: *size", "one.yaml")
    write("two.yaml", "import: [one.yaml]\ndefine: [{name: points, base: bad}]")
    write("three.yaml", "import: [two.yaml]")
    found = mistakes(write("main.yaml", "import: [three.yaml]"))
    assert {str(one.origin) for one in found} == {"one.yaml:3:38"}


def test_a_missing_import_lists_the_places_tried_and_causes_no_other_mistake(project):
    told = only_mistake(
        write("sub/main.yaml", "import: [gone.yaml]\ntrain: {data_loader: {dataset: ^points}}")
    )
    assert f"tried {project / 'sub/gone.yaml'}, {project / 'gone.yaml'}" in told


def test_an_import_cycle_is_spelt_out(project):
    write("a.yaml", "import: [points.yaml, b.yaml]")
    write("b.yaml", "import: [a.yaml]")
    assert "a.yaml → b.yaml → a.yaml" in only_mistake("a.yaml")


def test_a_hooks_methods_are_checked(project):
    add_parts("class Mine:\n    def after_validation(self, t): pass\n    def after_batch(self, t): pass")
    told = "".join(map(str, mistakes(variant("hooks: [Mine]"))))
    assert "never calls Mine.after_batch" in told
    assert "write `after_validation(self, trainer, scores)`" in told


def test_a_missing_folder_is_told_where_it_was_written(project):
    with pytest.raises(labrig.InputError, match=r"^override: train_data\.image_dir: there is no folder"):
        labrig.load("receipts", ["train_data.image_dir=gone"]).train()


def test_an_empty_file_says_what_it_needs(project):
    assert "empty.yaml:1:1: Experiment needs `structure`" in only_mistake(write("empty.yaml", ""))


def test_the_check_constructs_nothing(project):
    add_parts("class Net(Net):\n    def __init__(self, width): raise SystemExit('built')")
    assert "no mistakes" in command("check", "points.yaml").stdout


def doubling(first, template):
    return "\n".join([first, *(template.format(n=n, m=n - 1) for n in range(1, 30))])


PAST_LIMITS = {
    "size": ("# " + "x" * 2**20, "limit of 1 MiB"),
    "values": ("cmd: [" + "1," * 300_000 + "]", "more than 50,000 values"),
    "nesting": ("cmd: " + "[" * 200_000, "more than 64 deep"),
    "aliases": (doubling("cmd:\n  a0: &a0 [x]", "  a{n}: &a{n} [*a{m}, *a{m}]"), "more than 50,000 values"),
    "references": (
        doubling("cmd: ^a29\ndefine:\n- {name: a0}", "- {{name: a{n}, x: ^a{m}, y: ^a{m}}}"),
        "more than",
    ),
    "text": (doubling("cmd:\n  a0: xxxx", "  a{n}: ${{cmd.a{m}}}${{cmd.a{m}}}"), "characters"),
    "bases": ("define:\n" + "".join(f"- {{name: a{n}, base: a{n + 1}}}\n" for n in range(999)), "64 deep"),
}


@pytest.mark.parametrize("kind", PAST_LIMITS)
def test_past_a_limit_is_refused(project, kind):
    text, expected = PAST_LIMITS[kind]
    assert expected in only_mistake(variant(text))


def test_imports_past_the_limit_are_refused(project):
    for depth in range(40):
        write(f"{depth}.yaml", f"import: [{depth + 1}.yaml]")
    assert "more than 32 deep" in only_mistake("0.yaml")


WORDS = """
    null class base name cls import define package << -1 1e999 [] {} &a *a a.b:c model_args loss_class
    ^train_data ^Experiment ${train} ${seed} ${ $Size $load_root$ torch.nn DataLoader Experiment Affine
"""
PIECES = [*"[]{}:,-&*^$#!|>?'\"\t\n .\\\0é", *WORDS.split(), "9" * 5000, "{base: train_data}", "{0: null}"]


@settings(max_examples=200)
@given(st.sampled_from(["quickstart", "receipts"]), st.data())
def test_no_mutation_of_a_valid_file_ends_in_a_traceback(tmp_path, recipe, data):
    text = re.sub("#.*", "", (ROOT / f"experiments/{recipe}.yaml").read_text())
    random = data.draw(st.randoms(use_true_random=True))
    for _ in range(random.randint(1, 3)):
        spans = list(re.finditer(random.choice([r"[\w.^$]+", r"(?<=: ).+", r".+\n", r"(?s)."]), text))
        span = random.choice(spans)
        text = (
            text[: span.start()]
            + random.choice([*PIECES, "", *(one[0] for one in spans[::7])])
            + text[span.end() :]
        )
    (tmp_path / "mutant.yaml").write_text(text, encoding="utf-8")
    try:
        saved = ExperimentConfig(tmp_path / "mutant.yaml").yaml()
    except labrig.InputError as error:
        assert "mutant.yaml:" in str(error)
    else:
        (tmp_path / "mutant.yaml").write_text(saved, encoding="utf-8")
        assert ExperimentConfig(tmp_path / "mutant.yaml").yaml() == saved
