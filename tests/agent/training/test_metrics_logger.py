import os
import tracemalloc

import pytest

from safe_agent import UserError
from safe_agent.training.metrics_logger import read_learning_curves


def test_oversized_csv_is_rejected(tmp_path):
    (tmp_path / "metrics.csv").write_text("steps,return\n1,2\n")
    os.truncate(tmp_path / "metrics.csv", 1_100_000_000)
    with pytest.raises(UserError, match=r"metrics\.csv has 1,100,000,000 bytes"):
        read_learning_curves(tmp_path)


@pytest.mark.parametrize(("padded_size", "expected"), [(0, [2.0] * 100), (200_000_000, None)])
def test_csv_is_read_in_bounded_memory(tmp_path, padded_size, expected):
    path = tmp_path / "metrics.csv"
    path.write_text("steps,return\n" + "1,2\n" * 50_000)
    if padded_size:
        os.truncate(path, padded_size)
    tracemalloc.start()
    try:
        assert read_learning_curves(tmp_path).get("return") == expected
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()
