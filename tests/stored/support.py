import pytest

from tests.support import ROOT, rows, weights

STORED = ROOT / "tests/stored"


def nearly(values):
    """Return the values with a tolerance on each number, since another CPU may round differently."""
    return {
        key: value if isinstance(value, str) else pytest.approx(value, rel=1e-4, abs=1e-5)
        for key, value in values.items()
    }


def assert_as_released(folder, expected_weights, expected_rows):
    final_weights = {key: tensor.flatten().tolist() for key, tensor in weights(folder).items()}
    assert final_weights == nearly(expected_weights)
    assert rows(folder) == [nearly(row) for row in expected_rows]
