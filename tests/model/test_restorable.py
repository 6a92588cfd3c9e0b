"""A model that no checkpoint could restore is refused before it trains."""

import pytest

import labrig
from tests.support import RUN, add_parts, train

COUNTING = """
    class Counting(Net):
        calls = 0

        def forward(self, batch, training=True):
            self.calls += training
            return super().forward(batch, training)

        def get_extra_state(self):
            return self.calls

    class Restoring(Counting):
        def set_extra_state(self, state):
            self.calls = state

    class Plain(torch.nn.Linear):
        def _save_to_state_dict(self, destination, prefix, keep_vars):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination[prefix + "norm"] = self.weight.detach().norm()
"""


@pytest.mark.parametrize(
    ("builder", "name"),
    [
        ("{model: {class: Counting, width: 4}}", "_extra_state"),
        ("{model: {class: Plain, in_features: 2, out_features: 2}, loss: CrossEntropyLoss}", "norm"),
    ],
)
def test_state_that_loading_does_not_take_back_stops_the_run_at_its_start(project, builder, name):
    add_parts(COUNTING)
    with pytest.raises(labrig.InputError, match=f"`state_dict` has {name}, which"):
        train(f"structure.builder={builder}", "validation=null")
    assert not RUN.exists()


def test_extra_state_with_a_setter_is_restored(project):
    add_parts(COUNTING)
    result = train("structure.builder.model={class: Restoring, width: 4}", "train.steps=3", "validation=null")
    assert labrig.load_model(result.folder).calls == 3
