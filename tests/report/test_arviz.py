import numpy as np
import pytest

import platewise as pw


def test_a_mixed_fit_gives_one_chain_of_labelled_effects(sleep_fit):
    posterior = sleep_fit.to_arviz(2048)["posterior"]
    assert dict(posterior.sizes) == {"chain": 1, "draw": 2048, "Subject": 18, "effect": 2}
    np.testing.assert_array_equal(posterior["Days"][0], sleep_fit.draws()["Days"][:2048])
    for row in sleep_fit.group_effects().itertuples():
        draws = posterior["group_effects"].sel(Subject=row.Subject, effect=row.effect)
        assert abs(draws.mean() - row.estimate) < 5 * row.sd / np.sqrt(2048)


def test_the_groups_are_independent_given_the_parameters(sleep_ml):
    slopes = sleep_ml.to_arviz(2048)["posterior"]["group_effects"].to_numpy()[0, :, :, 1]
    theta = np.column_stack([np.ones(2048), sleep_ml.draws()[:2048]])
    residuals = slopes - theta @ np.linalg.lstsq(theta, slopes)[0]
    correlations = np.corrcoef(residuals.T)[np.triu_indices(18, 1)]
    assert abs(correlations.mean()) < 5 / np.sqrt(2048)


def test_a_loaded_fit_gives_the_same_tree(sleep_fit, sleepstudy, tmp_path):
    sleep_fit.save(tmp_path / "fit.pw")
    loaded = pw.load(tmp_path / "fit.pw")
    assert list(loaded.to_arviz(20)) == ["posterior"]
    assert loaded.to_arviz(20, data=sleepstudy).identical(sleep_fit.to_arviz(20))


def test_names_that_a_tree_cannot_hold_are_changed(sleepstudy):
    fit = pw.fit("Reaction ~ Days + I(Subject / 100) + (1 | Days)", sleepstudy, ml=True)
    posterior = fit.to_arviz(5)["posterior"]
    assert "I(Subject | 100)" in posterior
    assert posterior["group_effects"].dims == ("chain", "draw", "Days_dim", "effect")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"coords": {"subject": range(18)}}, "Did you mean 'Subject'"),
        ({"coords": {"Subject": range(3)}}, "18 labels"),
        ({"dims": {"days": []}}, "Did you mean 'Days'"),
        ({"dims": {"group_effects": ["person"]}}, "2 different names"),
        ({"num_draws": 0}, "num_draws"),
    ],
)
def test_bad_labels_are_refused(sleep_fit, options, message):
    with pytest.raises(pw.ModelError, match=message):
        sleep_fit.to_arviz(**options)
