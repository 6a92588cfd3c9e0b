"""A transformers model, sharded."""

import pytest

from tests.distributed.support import job, needs_sharding, run, together
from tests.support import add_parts, log, rows, train

pytestmark = [pytest.mark.xdist_group("hub"), needs_sharding]

JOBS = {"sharded": [], "compiled": ["train.compile={blocks: true, backend: eager}"]}
PARTS = """
    class Writer(nn.Module):
        def __init__(self):
            from transformers import GPT2Config, GPT2LMHeadModel

            super().__init__()
            no_dropout = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0)
            config = GPT2Config(vocab_size=200, n_embd=8, n_layer=2, n_head=2, **no_dropout)
            self.gpt = GPT2LMHeadModel(config)

        def forward(self, batch, training=True):
            tokens = batch["index"][:, None] + torch.arange(4)
            if not training:
                return self.gpt.generate(tokens, max_new_tokens=3, do_sample=False)
            output = self.gpt(tokens, labels=tokens)
            return output.loss, output.logits


    class TokenSum:
        higher_is_better = True

        def validate_measure(self, batch, output):
            return output[:, 4:].sum().item()

        def gather_measure(self, raws, logger):
            return {"sum": sum(raws)}
"""


def test_a_process_generates_while_another_has_no_batch_left(project):
    add_parts(PARTS)
    settings = ["structure.builder.model={class: Writer}", "structure.measurer=TokenSum", "train.steps=2"]
    settings += ["validation.data_loaders.dev.batch_size=40", "hang_timeout=60s"]
    together(2, *(job(name, *settings, "train.sharding=full", *more) for name, more in JOBS.items()))
    assert rows(run("sharded"), "dev") == rows(train(*settings).folder, "dev")
    assert "compiling the model's blocks (2 × GPT2Block)" in log(run("compiled"))
    assert rows(run("compiled")) == rows(run("sharded"))
