import pytest
import torch

from tests.model.pieces import PIECES
from tests.model.plain_loop import Mix, check

FOREACH_WOULD_DIFFER = 348  # many parameters, one of them in half precision


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about the plain loop's skipped steps
@pytest.mark.parametrize("seed", [*range(2 * len(PIECES)), FOREACH_WOULD_DIFFER])
def test_a_stopped_and_resumed_mix_of_awkward_pieces_has_the_bits_of_a_plain_loop(project, seed):
    mix = Mix.draw(seed)
    if torch.__version__ < "2.13":
        if "instance_norm" in mix.pieces:
            pytest.skip("an older torch rounds InstanceNorm's statistics anew in each validation")
        if mix.optimizer == "Adagrad" and mix.thaw is not None:
            pytest.skip("an older torch's Adagrad cannot step a group that is added later")
    check(seed)
