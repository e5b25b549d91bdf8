"""The bytes that a step sends, as `python -m benchmarks.exchange` counts them."""

import pytest

import jax_aclnn as ja
from benchmarks.exchange import Sizes, measure, sparse_step

TABLES = ja.TableSet({"t": ja.Table(4096, 64)}, {"f": ja.Feature("t")})

# For four devices with 1,024 examples each: one device's ids in bags of 32, and its pooled rows.
IDS, ROWS = 1024 * 32 * 4, 1024 * 64 * 4
# Each device sends its ids to the three others once. The rest is rows, or parts of them.
EXPECTED = {
    "Replicated": 3 * IDS + 3 * ROWS,
    "By rows": 3 * IDS + 2 * 3 * ROWS,
    "By columns": 3 * IDS + 2 * 3 * ROWS // 4,
    "By both": 3 * IDS + 2 * (ROWS + ROWS // 2),
}
CHECKS = 100  # The scalars of the loss and of the checks take fewer bytes than this.


def from_a_set(table, ids):
    return TABLES.concat({TABLES.key_of("t"): table}, {"f": ids}, ["f"])


@pytest.mark.parametrize("layout", EXPECTED)
@pytest.mark.parametrize(
    "step",
    [sparse_step(), sparse_step(passes_params=True), sparse_step(from_a_set)],
    ids=["without params", "with params", "TableSet"],
)
def test_a_step_sends_its_ids_once_and_one_row_for_each_bag(step, layout):
    assert 0 <= measure(step, 4, layout, Sizes(rows=4096)) - EXPECTED[layout] < CHECKS
