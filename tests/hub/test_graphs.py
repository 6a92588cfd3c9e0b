"""Models of transformers under `cuda_graph` and `compile`. Without a GPU, the graphs are simulated."""

import json
from importlib.metadata import version
from itertools import product

import pytest
import torch
from packaging.version import Version
from torch import nn

from concern.errors import InputError
from experiment.training import device_step, trainer
from experiment.training.compiling import Compile, CompiledModel
from structure.attention_masks import KnownMask, Padding, masks_without_waits
from tests.hub.families import DECODER, FAMILIES, LENGTH, TOKENS, Family, continued_text, decoder
from tests.support import AUTO, add_parts, assert_same_run, log, same, train, weights, write
from tests.training.test_graphs import GRAPH, ON_GPU, messages_of_same_run, replays  # noqa: F401
from tests.training.waits import watching_steps

pytestmark = pytest.mark.xdist_group("hub")
needs_recent_version = pytest.mark.skipif(
    Version(version("transformers")) < Version("5.27"), reason="its eager mask may send a zero to the device"
)

MODELS = FAMILIES | {
    "mistral": decoder(DECODER | {"sliding_window": 4}),
    "xlm": Family("MaskedLM", continued_text, TOKENS | {"emb_dim": 32, "n_layers": 1, "n_heads": 2}, None),
}
SAMPLES = """
    class Samples(list):
        def __init__(self):
            super().__init__(torch.load("samples.pt"))
"""


def write_experiment(name, masks="padded", has_lora=False, **settings):
    """Write an experiment whose masks are `padded`, `full` of ones, `absent`, or `mixed` between batches."""
    family = MODELS[name]
    torch.manual_seed(0)
    samples = [family.sample(index) for index in range(4)]
    for sample in samples[: {"full": 4, "mixed": 2}.get(masks, 0)]:
        sample["attention_mask"] = torch.ones(LENGTH, dtype=torch.long)
    for sample in samples if masks == "absent" else ():
        del sample["attention_mask"]
    torch.save(samples, "samples.pt")
    add_parts(SAMPLES)
    config = {"class": "transformers.AutoConfig.for_model", "model_type": name, **family.settings, **settings}
    model = {"class": f"transformers.AutoModelFor{family.head}.from_config", "config": config}
    if has_lora:
        lora = {"class": "peft.LoraConfig", "task_type": family.task_type, "target_modules": family.targets}
        model = {"class": "peft.get_peft_model", "model": model, "peft_config": lora}
    experiment = {
        "package": ["./parts.py"],
        "structure": {"builder": {"model": model, "call": "keywords"}},
        "train": {
            "data_loader": {"dataset": {"class": "Samples"}, "batch_size": 2, "shuffle": False},
            "scheduler": {"optimizer": "AdamW", "optimizer_args": {"lr": 0.01, "fused": True}},
            "steps": 8,
        },
        "logger": {"log_interval": 2, "writers": []},
    }
    return write("model.json", json.dumps(experiment))


@pytest.mark.skipif(ON_GPU, reason="on a GPU, transformers' own masks may choose other kernels")
@pytest.mark.parametrize(
    ("name", "masks", "has_lora"),
    [*product(["llama", "bert", "t5"], ["padded"], [False, True]), ("llama", "full", False)],
)
def test_a_step_reads_no_value_and_takes_one_path_with_transformers_own_bits(
    monkeypatch, name, masks, has_lora
):
    file = write_experiment(name, masks, has_lora)

    def last_step(run_name, is_captured):
        with watching_steps(is_captured) as steps:
            train(f"name={run_name}", "train.steps=2", file=file)
        return steps[-1]

    watched, captured = last_step("watched", False), last_step("captured", True)
    assert watched.waits == [] and watched.operators == captured.operators
    for module in (device_step, trainer):
        monkeypatch.setattr(module, "has_pretrained_model", lambda model: False)
    alone = last_step("alone", False)
    assert "masking_utils.py" in alone.waits[0]
    assert alone.operators != last_step("alone_captured", True).operators
    assert_same_run("workspace/watched/version_0", "workspace/alone/version_0")


@pytest.mark.parametrize(
    ("name", "masks", "has_lora", "settings"),
    [
        ("llama", "mixed", True, {}),
        ("llama", "absent", True, {}),
        pytest.param("llama", "mixed", False, {"attn_implementation": "eager"}, marks=needs_recent_version),
        ("mistral", "mixed", False, {}),
        ("gpt2", "absent", False, {}),
        ("bert", "mixed", True, {}),
        ("t5", "mixed", True, {}),
    ],
)
def test_a_model_is_replayed_with_the_eager_bits(replays, name, masks, has_lora, settings):  # noqa: F811
    assert messages_of_same_run(file=write_experiment(name, masks, has_lora, **settings)) == []
    assert next(iter(replays)) == (4 if masks == "mixed" else 6)


def test_padding_that_a_device_process_adds_is_not_overlooked(monkeypatch):
    file = write_experiment("bert", "full")
    add_parts("""
        class HideTokens:
            def __call__(self, batch):
                return batch | {"attention_mask": batch["attention_mask"].tril(4)}
    """)
    settings = ["train.device_processes=[HideTokens]", "train.steps=1"]
    loss = train(*settings, file=file).history[0]["loss"]
    assert loss != train("train.steps=1", file=file).history[0]["loss"]
    for module in (device_step, trainer):
        monkeypatch.setattr(module, "has_pretrained_model", lambda model: False)
    assert loss == train(*settings, file=file).history[0]["loss"]


def test_another_kind_of_attention_gets_an_ordinary_mask():
    """flex_attention compiles a function that holds the mask."""
    from transformers import AttentionMaskInterface

    mask, flex_mask = torch.tensor([[True, False]]), AttentionMaskInterface()["flex_attention"]
    AttentionMaskInterface.register("flex_attention", lambda attention_mask: attention_mask)
    try:
        with masks_without_waits():
            make_mask = AttentionMaskInterface()["flex_attention"]
            assert make_mask(attention_mask=KnownMask.of(mask, Padding(True))) is mask
    finally:
        AttentionMaskInterface.register("flex_attention", flex_mask)


def test_a_model_that_makes_its_mask_from_the_padding_token_is_not_given_one():
    file = write_experiment("xlm", "absent", pad_index=0)
    graphed = train("name=graphed", GRAPH, file=file)
    assert graphed.model.implied_masks == {}
    assert_same_run(graphed.folder, train(file=file).folder)


def test_a_wait_in_transformers_is_named_by_its_line():
    file = write_experiment(
        "llama", rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    )
    (message,) = messages_of_same_run(file=file)
    assert "modeling_rope_utils.py:" in message and "reached from" not in message


@pytest.mark.parametrize("change", [lambda mask: mask.__setitem__(0, 0), lambda mask: mask[0].zero_()])
def test_a_mask_that_is_written_to_forgets_that_it_had_no_padding(change):
    mask = KnownMask.of(torch.ones(2, 3), Padding(False))
    assert mask.shape == (2, 3) and mask.to(torch.bool).padding.is_present is False
    change(mask.view(2, 3))
    assert mask.to(torch.bool).padding.is_present is None


@pytest.fixture
def graph_sizes(monkeypatch):
    """The number of nodes in each graph that torch.compile traces. The graphs run as they are."""
    sizes, real_compile = [], torch.compile

    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph

    def compile_with_backend(model, dynamic, **arguments):
        return real_compile(model, backend=backend, fullgraph=True, dynamic=dynamic)

    monkeypatch.setattr(torch, "compile", compile_with_backend)
    return sizes


shares_blocks = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 compiles each block anew")


@shares_blocks
def test_a_repeated_block_is_compiled_once(graph_sizes, monkeypatch):
    file = write_experiment("llama", "full", has_lora=True, num_hidden_layers=4)
    if not ON_GPU:  # The second step is told that it is being captured, which must not compile anything anew.
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: len(graph_sizes) >= 2)
    settings = ["train.activation_checkpointing=[LlamaDecoderLayer]", "train.steps=2"]
    settings += ["validation.data_loaders.dev={dataset: Samples, batch_size: 3}"]
    compiled = train("name=compiled", "train.compile={blocks: true}", *settings, file=file)
    assert len(graph_sizes) == 2  # The input of the first block needs no gradient, unlike that of the others.
    assert "compiling the model's blocks (4 × LlamaDecoderLayer)" in log(compiled.folder)
    assert same(weights(compiled.folder), weights(train(*settings, file=file).folder))
    assert not any("forward" in vars(module) for module in compiled.model.modules())


@shares_blocks
def test_each_kind_of_call_of_a_block_is_compiled_for_eight_shapes(graph_sizes):
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2)) for _ in range(3)))
    compiled = CompiledModel(model, Compile(blocks=True, dynamic=False), torch.device("cpu"))
    with compiled:
        for size in range(1, 6):
            compiled.forward(torch.ones(size, 2))
    assert len(graph_sizes) == 2 * 5


@pytest.mark.parametrize(
    ("value", "cause"),
    [("{blocks: [Missing]}", "Missing"), ("{blocks: true, options: {missing: 1}}", "missing")],
)
def test_a_mistake_about_blocks_stops_the_run_before_its_first_step(value, cause):
    with pytest.raises(InputError, match=f"compile.*{cause}"):
        train(f"train.compile={value}", file=write_experiment("llama", num_hidden_layers=2))


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot trace all of transformers' code")
def test_a_whole_model_is_compiled_as_one_graph(graph_sizes):
    train("train.compile=true", "train.steps=3", file=write_experiment("llama", "mixed"))
    assert len(graph_sizes) == 1


def test_compiled_blocks_are_replayed_and_resume_with_the_same_bits(replays, stopped_at):  # noqa: F811
    file = write_experiment("llama", "mixed", num_hidden_layers=2)
    blocks = "train.compile={blocks: [LlamaMLP], backend: eager}"
    assert messages_of_same_run(blocks, file=file) == []
    assert next(iter(replays)) == 4
    stopped_at(3, blocks, GRAPH, file=file)
    assert_same_run(train(AUTO, blocks, GRAPH, file=file).folder, "workspace/eager/version_0")
