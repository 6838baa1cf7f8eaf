"""What a Gaussian model fills in or draws stays on the scale of its column."""

import numpy as np
import pandas as pd
import pytest

import platewise as pw
from platewise.deep import examples
from platewise.deep.scaling import Scaling


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    common, specific = rng.normal(size=300), rng.normal(size=(5, 300))
    a, b, c, d, e = common + specific / 2
    columns = {"rating": np.clip(np.round(3 + 1.5 * a), 1, 5), "income": np.exp(b)}
    return pd.DataFrame(columns | {"share": 1 / (1 + np.exp(-2 * c)), "debt": -np.exp(d), "z": e})


def bounds(x):
    return Scaling.of(pw.DeepLatent(2), *examples.for_training(x, None, ())).bounds


def test_only_a_shared_extreme_or_a_sign_ends_a_scale(table):
    expected = [[1, 0, 0, -np.inf, -np.inf], [5, np.inf, 1, 0, np.inf]]
    np.testing.assert_array_equal(bounds(table), expected)


def test_the_pixels_of_an_image_share_one_scale():
    images = np.uint8([[[3, 200], [7, 9]], [[5, 8], [200, 3]], [[4, 8], [7, 9]]])
    np.testing.assert_array_equal(bounds(images), [[3] * 4, [200] * 4])


def test_imputations_and_samples_keep_to_the_scale_after_saving_too(table, tmp_path):
    pw.fit(pw.DeepLatent(1, ()), table, held_out=0, epochs=60).save(tmp_path / "fit.pw")
    fit, (low, high) = pw.load(tmp_path / "fit.pw"), bounds(table)
    gaps = table[:40].assign(rating=np.nan, income=np.nan, share=np.nan)
    gaps.loc[0, "z"] = 30
    draws, means = fit.impute(gaps, 8), fit.impute(gaps)
    for found in (np.vstack(draws), means, fit.sample(500), fit.reconstruct(gaps)):
        assert np.all((low <= found) & (found <= high))
    assert (means[0, 0], means[0, 4]) == (5, 30)
    assert means[0, 1] > table["income"].mean()
