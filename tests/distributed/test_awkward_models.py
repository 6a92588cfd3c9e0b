from tests.distributed.support import assert_close_weights, job, run, together
from tests.support import AUTO, add_parts, assert_same_run, resumed_at, train

PARTS = """
    class Ragged(Net):
        '''Its loss is a mean over some of the samples, and its cache is as long as each process needs.'''

        def __init__(self, width: int):
            super().__init__(width)
            self.register_buffer("cache", torch.zeros(0))

        def forward(self, batch, training=True):
            if self.training:
                self.cache = torch.zeros(max(len(self.cache), batch["index"].max()))
            logits, kept = super().forward(batch, training=False), batch["index"] % 3 == 0
            loss = nn.functional.cross_entropy(logits[kept], batch["y"][kept])
            return (loss, logits) if training else logits

        def loss_count(self, batch):
            return (batch["index"] % 3 == 0).sum()

    class Thaw:
        def before_step(self, trainer):
            if trainer.step == 2:
                trainer.model.requires_grad_(True)
"""


def test_two_processes_equal_one_with_counted_losses_unfreezing_and_a_closure(project):
    add_parts(PARTS)
    ragged = [
        "structure.builder.model={class: Ragged, width: 8}",
        "train.frozen=[first]",
        "hooks=[Thaw, Interrupt]",
    ]
    lbfgs = ["train.scheduler.optimizer_args=null", "train.steps=2"]
    lbfgs += ["train.scheduler={optimizer: LBFGS, optimizer_args: {lr: 0.3, max_iter: 3}}"]
    together(
        2,
        job("two", *ragged),
        job("resumed", *ragged, stop_at=5),
        job("resumed", *ragged, AUTO),
        job("lbfgs_two", *lbfgs),
    )
    assert resumed_at(run("resumed")) == [5]
    assert_same_run(run("two"), run("resumed"))
    train("name=one", *ragged)
    train("name=lbfgs_one", *lbfgs)
    assert_close_weights("one", "two")
    assert_close_weights("lbfgs_one", "lbfgs_two")
