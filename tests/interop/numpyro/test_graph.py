import jax
import jax.numpy as jnp
import numpy as np

from platewise.interop.numpyro.graph import Graph

THETA, Z, TERM = ("theta", "scale"), ("z", "effect"), ("term", "y")
INPUTS = {THETA: np.float32([0.5, 2]), Z: np.float32([1, -3])}


def graph_of(function):
    return Graph.of(lambda values: {TERM: function(values[THETA], values[Z])}, INPUTS, {})


def test_graphs_are_equal_only_if_their_constants_are_at_any_depth():
    def weighted(weights, offset):
        def step(total, x):
            return total + offset * x, None

        return graph_of(lambda theta, z: jax.lax.scan(step, 0.0, theta * z * weights)[0])

    ones = np.ones(2, np.float32)
    assert len({weighted(ones, 1.5), weighted(ones.copy(), 1.5)}) == 1
    assert len({weighted(ones, 1.5), weighted(2 * ones, 1.5), weighted(ones, 2.5)}) == 3


def test_an_output_depends_on_nothing_that_is_only_printed_or_passed_through_a_call():
    def printing(theta, z):
        jax.debug.print("{}", z)
        return jax.jit(lambda *each: [-x for x in each])(theta, z)[0]

    assert graph_of(printing).kinds_behind(TERM) == {"theta"}


def test_the_work_on_theta_alone_is_hoisted():
    derive, rest = graph_of(lambda theta, z: jnp.exp(theta) * z).hoisted("theta")
    derived = derive({THETA: INPUTS[THETA]})
    np.testing.assert_allclose(*derived.values(), np.exp(INPUTS[THETA]), rtol=1e-6)
    found = rest(derived | {Z: INPUTS[Z]})[TERM]
    np.testing.assert_allclose(found, np.exp(INPUTS[THETA]) * INPUTS[Z], rtol=1e-6)
