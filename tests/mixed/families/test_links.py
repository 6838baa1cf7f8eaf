import numpy as np
import pytest

from platewise.mixed.families.links import LINKS, OF_PROBABILITY


@pytest.mark.parametrize("link", OF_PROBABILITY)
def test_an_extreme_predictor_gives_a_certainty_without_a_warning(link):
    with np.errstate(over="raise"):
        assert LINKS[link].inverse(np.array([-1e4, 1e4])).tolist() == [0, 1]
