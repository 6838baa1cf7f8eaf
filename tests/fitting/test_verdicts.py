"""A sample of benchmarks/verdicts.py, whose references are kept beside it."""

import pytest
import verdicts


@pytest.mark.parametrize(
    "name",
    [
        "huge variance/0/0",
        "zero variance/0/0",
        "separation/0/0",
        "separation/2/0",
        "heavy tails/3/0",
        "rare events/2/0",
        "wrong family/0/0",
        "three groups/2/0",
    ],
)
def test_a_hard_problem_is_ok_and_agrees_with_nuts(name):
    outcome = verdicts.judge(name)
    # Each side has at least some 400 effective draws, so their means differ by 0.05 sd or so.
    assert (outcome.verdict, outcome.error < 0.2) == ("ok", True)


def test_a_posterior_with_a_mirror_image_is_not_ok():
    outcome = verdicts.judge("own densities/2/4")
    assert (outcome.verdict, outcome.error > verdicts.MOST_ERROR) == ("unreliable", True)
    assert "two separate peaks" in outcome.cause
