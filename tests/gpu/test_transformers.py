"""Models of transformers in real graphs. tests/hub/test_graphs.py also uses them where there is a GPU."""

import pytest
import torch

from tests.hub.test_graphs import write_experiment
from tests.support import AUTO, add_parts, assert_same_run, log, train
from tests.training.test_graphs import GRAPH, messages_of_same_run, replays  # noqa: F401

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

BF16 = "precision=bf16"


@pytest.mark.parametrize("has_lora", [False, True])
@pytest.mark.parametrize("masks", ["padded", "full", "absent"])
@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_a_model_is_replayed_in_bf16_with_the_eager_bits(replays, name, masks, has_lora):  # noqa: F811
    assert messages_of_same_run(BF16, file=write_experiment(name, masks, has_lora)) == []
    assert list(replays) == [6, 5, 0]


@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_an_eager_step_does_not_wait(name):
    file = write_experiment(name, "mixed", has_lora=True)
    add_parts("""
        class Strict:
            def before_step(self, trainer):
                torch.cuda.set_sync_debug_mode("error" if trainer.step > 1 else "default")

            def after_step(self, trainer):
                torch.cuda.set_sync_debug_mode("default")
    """)
    try:
        assert train(BF16, "hooks=[Strict]", file=file).step == 8
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("blocks", [False, True])
def test_a_compiled_model_is_replayed_and_resumes_with_the_same_bits(replays, stopped_at, blocks):  # noqa: F811
    file = write_experiment("llama", "mixed", has_lora=True, num_hidden_layers=3)
    settings = [BF16, f"train.compile={{blocks: {blocks}}}"]
    assert messages_of_same_run(*settings, file=file) == []
    assert next(iter(replays)) >= 4
    stopped_at(3, *settings, GRAPH, file=file)
    resumed = train(AUTO, *settings, GRAPH, file=file)
    assert "compiling the model" in log(resumed.folder)
    assert_same_run(resumed.folder, "workspace/eager/version_0")
