import io
import signal
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import labrig
from experiment.checkpoints.values import TAG, from_storable, to_storable
from tests.support import AUTO, add_parts, assert_same_run, train

Pair = namedtuple("Pair", "left right")

keys = st.one_of(
    st.integers(),
    st.text(max_size=3),
    st.binary(max_size=3),
    st.sampled_from([None, True, 0.1, 2j, Path("a/b"), range(1, 9, 2), signal.SIGINT, frozenset([1])]),
    st.sampled_from(
        [np.float32(0.1), np.float64(0.1), np.uint8(3), np.True_, np.str_("é"), np.datetime64("2020")]
    ),
)
arrays = st.sampled_from([np.arange(4.0).reshape(2, 2).T, np.array(["ab", "c"]), np.array(3), torch.ones(2)])
values = st.recursive(
    keys | arrays | st.sets(keys, max_size=1) | st.binary().map(bytearray),
    lambda inner: st.one_of(
        st.lists(inner),
        st.lists(inner).map(tuple),
        st.builds(deque, st.lists(inner), st.sampled_from([None, 2])),
        st.builds(Pair, inner, inner),
        st.dictionaries(keys, inner),
        st.dictionaries(keys, inner).map(OrderedDict),
        st.lists(keys).map(Counter),
        st.builds(defaultdict, st.sampled_from([None, list, float]), st.dictionaries(keys, inner)),
    ),
    max_leaves=8,
)


@given(values)
def test_a_value_comes_back_from_a_file_as_it_was_given(value):
    file = io.BytesIO()
    torch.save(to_storable(value, "state"), file)
    file.seek(0)
    assert repr(from_storable(torch.load(file, weights_only=True))) == repr(value)


@pytest.mark.parametrize("value", [UserDict(), defaultdict(lambda: 1), namedtuple("Local", "x")(1), object()])
def test_what_cannot_come_back_as_it_is_is_refused(value):
    with pytest.raises(labrig.InputError, match=rf"state\['key'\] is of type {type(value).__name__}"):
        to_storable({"key": value}, "state")


def test_a_checkpoint_cannot_have_any_other_class_called():
    with pytest.raises(labrig.InputError):
        from_storable((TAG, "class", "pathlib", "Path", "a"))


def test_a_hooks_window_keeps_its_length_over_a_resume(project, stopped_at):
    add_parts("""
        import collections

        class Recent:
            def __init__(self):
                self.steps = collections.deque(maxlen=2)

            def after_step(self, trainer):
                self.steps.append(trainer.step)
                trainer.record("recent", sum(self.steps))

            def state_dict(self):
                return vars(self)

            def load_state_dict(self, state):
                vars(self).update(state)
    """)
    hooks = "hooks=[Recent, Interrupt]"
    straight = train(hooks)
    stopped_at(7, hooks)
    assert_same_run(straight.folder, train(hooks, AUTO).folder)
