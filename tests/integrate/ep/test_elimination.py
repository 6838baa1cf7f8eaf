"""The factorisation in both of its layouts, alone and in a batch, against dense algebra."""

import numpy as np
import pytest
from scipy import sparse

from platewise.integrate.ep import indexing
from platewise.integrate.ep.elimination import Factorisation
from platewise.integrate.ep.pattern import Pattern
from platewise.model.latent_gaussian import Factor


@pytest.mark.parametrize("is_dense", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_elimination_agrees_with_dense_algebra(seed, is_dense, monkeypatch):
    rng, rows, nested = np.random.default_rng(seed), 600, seed % 2
    finest = rng.integers(160, size=rows)
    levels = (
        [finest // 3, finest, finest // 12]
        if nested
        else [finest % 11, finest // 2, rng.integers(5, size=rows)]
    )
    factors = [
        Factor(np.unique(x, return_inverse=True)[1], rng.normal(size=(rng.integers(1, 4), rows)))
        for x in levels[: 1 if seed == 0 else 3]
    ]
    monkeypatch.setattr(Pattern, "_is_best_dense", lambda *_: is_dense)
    pattern, precisions = Pattern(factors), rng.random((2, rows))
    assert (sum(map(len, pattern.blocks)) > 1) == (nested and not is_dense)
    a = np.concatenate([each.columns for each in factors])
    dense, identity = np.zeros((pattern.size, rows)), np.eye(pattern.size)
    dense[pattern.index, np.arange(rows)] = a
    batch = Factorisation(pattern, np.array([a, a]), precisions)
    for member, precision in enumerate(precisions):
        inverse = np.linalg.inv(identity + dense * precision @ dense.T)
        expected = (inverse @ dense)[pattern.index, np.arange(rows)]
        alone = Factorisation(pattern, a, precision)
        root = alone.place(identity)
        np.testing.assert_allclose(root.T @ root, inverse, atol=1e-10)
        for solved in (alone.solve(identity), batch.solve(identity[:, None])[:, member]):
            np.testing.assert_allclose(solved, inverse, atol=1e-10)
        for with_eta in (alone.with_eta(), batch.with_eta()[member]):
            np.testing.assert_allclose(with_eta, expected, atol=1e-10)
        for log_pivots in (alone.log_pivots, batch.log_pivots[member]):
            assert 2 * log_pivots.sum() == pytest.approx(np.linalg.slogdet(inverse)[1])


def test_a_block_that_is_large_enough_for_panels_agrees_too():
    rng, rows = np.random.default_rng(0), 6000
    levels = [rng.permutation(rows) % count for count in (520, 501)]
    pattern, a = Pattern([Factor(x, np.ones((1, rows))) for x in levels]), np.ones((2, rows))
    dense = sparse.coo_array((a.ravel(), (pattern.index.ravel(), np.tile(np.arange(rows), 2))))
    inverse = np.linalg.inv(np.eye(pattern.size) + dense @ dense.T)
    expected = inverse[pattern.index[:, None], pattern.index].sum(axis=1)
    np.testing.assert_allclose(Factorisation(pattern, a, a[0]).with_eta(), expected, atol=1e-10)


@pytest.mark.parametrize("entries", [50, 3000, 40_000])
def test_a_sparse_product_of_any_size_is_the_dense_one(entries):
    rng = np.random.default_rng(0)
    rows, columns = rng.integers([[30], [20]], size=(2, entries))
    values, vectors, matrix = rng.normal(size=entries), rng.normal(size=(5, 20)), np.zeros((30, 20))
    np.add.at(matrix, (rows, columns), values)
    found = indexing.sparse_product(values, rows, columns, vectors, 30)
    np.testing.assert_allclose(found, vectors @ matrix.T, atol=1e-10)


def test_components_are_those_of_scipy():
    edges = np.random.default_rng(0).integers(500, size=(2, 300))
    graph = sparse.coo_array((np.ones(300), tuple(edges)), (500, 500))
    expected = sparse.csgraph.connected_components(graph, directed=False)[1]
    found = np.unique(indexing.components(*edges, 500), return_inverse=True)[1]
    np.testing.assert_array_equal(found, expected)
