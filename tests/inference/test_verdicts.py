"""A sample of the hard problems, and checks of the references and scores that it rests on."""

import numpy as np
import pytest
from reference import hard_gaussian, hard_marginals, hard_problems, hard_scores, verdicts
from scipy import stats

from platewise.mixed import families
from platewise.mixed.families import links

OTHER_PROBLEMS = [
    "huge variance/0/0",
    "zero variance/0/0",
    "separation/2/0",
    "rare events/2/0",
    "wrong family/0/0",
    "three groups/2/0",
]


@pytest.mark.parametrize(
    "name",
    [
        "separation/0/0",
        "heavy tails/3/0",
        *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_PROBLEMS),
    ],
)
def test_a_hard_problem_is_ok_with_the_means_and_intervals_of_its_reference(name):
    outcome = verdicts.judge(name)
    assert (outcome.verdict, outcome.is_wrong) == ("ok", False), outcome.scores


@pytest.mark.slow
def test_a_posterior_with_a_mirror_image_is_not_ok():
    outcome = verdicts.judge("own densities/2/4")
    assert (outcome.verdict, outcome.scores.are_right) == ("unreliable", False)
    assert "two separate peaks" in outcome.cause


@pytest.mark.parametrize(
    ("shift", "stretch", "is_right"),
    [(0.25, 1, True), (0.35, 1, False), (0, 0.85, True), (0, 0.83, False), (0, 1.17, False)],
)
def test_a_score_allows_for_the_error_of_the_reference(shift, stretch, is_right):
    # Two standard errors are 0.1 sd of a mean, and 4% of a width.
    columns = np.array([0, 1, -2, 2, 0.05, 0, 0, 0, 0.08])[:, None] * [1, 10]
    changed = 10 * np.array([shift, stretch, shift - 2 * stretch, shift + 2 * stretch])
    parameters = {"a": (0, 1, -2, 2), "b": changed}
    scores = hard_scores.compare(parameters, hard_marginals.Marginals(*columns))
    assert (scores.are_right, scores.limit.worst) == (is_right, "b")
    assert (scores.mean.raw, scores.width.raw) == pytest.approx((shift, stretch))


def test_the_exact_gaussian_reference_agrees_with_weighted_draws_from_the_prior():
    rng, count = np.random.default_rng(0), 200_000
    y, group = np.array([0.3, 1.9, -1.2, 0.1, 2.5, 1.0]), np.repeat(np.arange(3), 2)
    x, width = np.c_[np.ones(6), [0, 1, 1, 3, 2, 5]], 2.5 * y.std(ddof=1)
    slope = rng.normal(0, width / x[:, 1].std(ddof=1), count)
    intercept = rng.normal(y.mean(), width, count) - slope * x[:, 1].mean()
    sd, sigma = width * np.abs(rng.standard_t(3, (2, count)))
    # A group's two residuals have a sum and a difference that are independent.
    first, second = (y[:, None] - x @ [intercept, slope]).reshape(3, 2, -1).swapaxes(0, 1)
    weights = stats.norm.pdf(first + second, 0, np.sqrt(4 * sd**2 + 2 * sigma**2)).prod(axis=0)
    weights *= stats.norm.pdf(first - second, 0, np.sqrt(2) * sigma).prod(axis=0)
    drawn = hard_marginals.of_draws(np.c_[intercept, slope, sd, sigma], weights)

    exact = hard_gaussian.posterior(y, x, group)

    assert np.all(np.abs(np.subtract(exact[:4], drawn[:4])) < 5 * np.array(drawn[4:8]))


def test_every_family_and_link_has_a_hard_problem():
    recipes = [recipe for each in hard_problems.RECIPES.values() for recipe in each]
    assert {recipe.family for recipe in recipes} == set(families.NAMES)
    assert {recipe.link or "logit" for recipe in recipes} == set(links.OF_PROBABILITY)
