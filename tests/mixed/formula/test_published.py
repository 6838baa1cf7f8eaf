"""The published models of `reference/published.py`, as they were written."""

import numpy as np
import pytest
from reference import published
from scipy import optimize

import platewise as pw
from platewise.io.pieces import Pieces
from platewise.mixed import families
from platewise.mixed.build import pieces
from platewise.mixed.formula import design, parser
from platewise.mixed.predictor import OF_RESPONSE
from platewise.runtime.cluster import ALONE


def block_of(model):
    data = model.table()
    parsed = parser.parse(model.formula).for_columns(list(data))
    training = design.training_rows(parsed, Pieces.of(parsed.read(data)))
    state = design.learn_state(parsed, training.batches.first) | {OF_RESPONSE: {}}
    family = families.named(model.family)
    return pieces.build(parsed, family, state, training, 1, ALONE).pieces.first


def maximum(block):
    """Maximise a Gaussian model's profiled likelihood, which needs only cross-products."""
    x = np.linalg.svd(block.design.mean.values, full_matrices=False)
    x, y, widths, z = x.U[:, x.S / x.S[0] > 1e-9], block.response.values, [], []
    for matrices, group in zip(block.design.blocks, block.groups, strict=True):
        for each in matrices:
            columns = np.linalg.qr(each.values).Q * np.sqrt(len(y))
            z.append(np.eye(group.max() + 1)[group][:, :, None] * columns[:, None, :])
            widths.append(columns.shape[1])
    start = np.concatenate([np.eye(width)[np.tril_indices(width)] for width in widths])
    every = np.column_stack([*(each.reshape(len(y), -1) for each in z), x, y - y.mean()])
    products, size = every.T @ every, every.shape[1] - x.shape[1] - 1

    def deviance(entries):
        factor, rest, at = np.eye(len(products)), iter(entries), 0
        for each, width in zip(z, widths, strict=True):
            lower, own = np.zeros((width, width)), slice(at, at := at + each[0].size)
            lower[np.tril_indices(width)] = [next(rest) for _ in range(sum(range(width + 1)))]
            factor[own, own] = np.kron(np.eye(each.shape[1]), lower)
        penalised = factor.T @ products @ factor + np.diag(np.arange(len(products)) < size)
        roots = np.diag(np.linalg.cholesky(penalised))
        variance = roots[-1] ** 2 / len(y)
        return 2 * np.log(roots[:size]).sum() + len(y) * (1 + np.log(2 * np.pi * variance))

    return -optimize.minimize(deviance, start).fun / 2


@pytest.mark.parametrize("name", published.SUPPORTED)
def test_the_design_builds_and_a_small_one_has_the_maximum_of_lme4(name):
    block = block_of(model := published.MODELS[name])
    widths = [sum(len(each.names) for each in factor) for factor in block.design.blocks]
    num_effects = np.dot(widths, [group.max() + 1 for group in block.groups])
    assert num_effects > 1
    if model.log_likelihood is not None and num_effects < 150:
        assert maximum(block) == pytest.approx(model.log_likelihood, abs=published.TOLERANCE)


def test_a_fit_of_a_keyword_with_pi_and_group_means_answers_the_same_once_saved(tmp_path):
    table = published.MODELS["Oats-1"].table().iloc[3:]
    text = "yield ~ sin(pi * nitro) + ave(nitro, Block) + relevel(Variety, 'Victory') + (1 | Block)"
    fit = pw.fit(text, table, reml=True)
    fit.save(tmp_path / "oats.pw")
    found = pw.load(tmp_path / "oats.pw").predict(table[:1].assign(pi=3.0))
    np.testing.assert_allclose(found["mean"], fit.predict()["mean"][:1])
    assert {name for name, _ in fit.marginal_effects().index} == {"nitro", "Variety"}
    with pytest.raises(pw.DataError, match="looks like the fit's 'I'"):
        fit.predict(table.assign(Block=table.Block.str.lower()))
