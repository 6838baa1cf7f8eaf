import numpy as np
import pytest

import platewise as pw
from platewise.model import layout


def random_sizes(seed):
    rng = np.random.default_rng(seed)
    return np.ceil(rng.lognormal(1, rng.uniform(0, 2.5), rng.integers(1, 3000))).astype(int)


@pytest.mark.parametrize("seed", range(8))
def test_every_row_is_visited_once_and_under_its_own_group(seed):
    sizes, rng = random_sizes(seed), np.random.default_rng(seed)
    group = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    batches = np.array_split(rng.permutation(len(sizes)), min(seed + 1, len(sizes)))
    packed = layout.pack(pw.Groups(np.arange(len(group), dtype=np.int32), group), batches)
    visits, shapes = [], set()
    for batch, parts in zip(batches, packed, strict=True):
        assert sorted(np.concatenate([part.groups for part in parts])) == sorted(batch)
        for _, chunk, _, groups, leaders, *_ in parts:
            rows = np.asarray(chunk.rows)[int(chunk.first_step) :][: int(chunk.num_steps)]
            assert np.all(group[rows] == np.asarray(chunk.group))
            np.testing.assert_array_equal(np.flatnonzero(chunk.leads), leaders)
            np.testing.assert_array_equal(np.asarray(chunk.group)[leaders], groups)
            visits.append(rows[np.arange(len(rows))[:, None] < np.asarray(chunk.length)])
            shapes.add((chunk.rows.shape, chunk.leader is None))
    np.testing.assert_array_equal(np.sort(np.concatenate(visits)), np.arange(len(group)))
    assert len(shapes) == 1


def test_one_huge_group_costs_rows_plus_groups_and_not_their_product():
    group = np.r_[np.zeros(2_000_000, int), np.arange(1, 20_000)]
    [parts] = layout.pack(pw.Groups(np.zeros(len(group), np.float32), group))
    assert parts[0].chunk.rows.size < 1.5 * len(group)


@pytest.mark.parametrize(
    ("rows", "group", "message"),
    [
        (np.zeros(3), [0, 2, 2], "Group 1 has no rows"),
        (np.zeros(3), [0, -1, 1], "runs from -1"),
        (np.zeros(3), [0, 1, 10**12], "leaving gaps"),
        (np.zeros(3), ["a", "b", "a"], "integers"),
        ({"y": np.zeros(2)}, [0, 1, 1], r"rows\['y'\] has shape \(2,\)"),
        (np.array(["a", "b"]), [0, 1], "must hold numbers"),
        (np.zeros(0), [], "no rows"),
    ],
)
def test_bad_groups_are_refused_on_the_host(rows, group, message):
    with pytest.raises(pw.DataError, match=message):
        pw.Groups(rows, group)
