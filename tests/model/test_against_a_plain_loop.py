import pytest

from tests.model.pieces import PIECES
from tests.model.plain_loop import check

FOREACH_WOULD_DIFFER = 348  # many parameters, one of them in half precision


@pytest.mark.filterwarnings("ignore::UserWarning")  # torch's, about the plain loop's skipped steps
@pytest.mark.parametrize("seed", [*range(2 * len(PIECES)), FOREACH_WOULD_DIFFER])
def test_a_stopped_and_resumed_mix_of_awkward_pieces_has_the_bits_of_a_plain_loop(project, seed):
    check(seed)
