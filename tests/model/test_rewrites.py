import jax
import jax.numpy as jnp
import numpy as np
import pytest

from platewise.model import rewrites

SIZES = {"a": 2, "b": 3, "c": 4, "d": 5, "z": 5000}


@pytest.mark.parametrize(
    "pattern", ["a,a->", "ab,b->a", "a,ab->b", "ab,cb->ca", "abc,dca->bd", "ab,acb->ca", "z,z->"]
)
def test_rewritten_products_match_numpy(pattern, double_precision):
    rng = np.random.default_rng(0)
    shapes = [[SIZES[axis] for axis in axes] for axes in pattern.split("->")[0].split(",")]
    arrays = [rng.normal(size=shape) for shape in shapes]

    def rewritten(*arrays):
        product = jax.jit(lambda *each: jnp.einsum(pattern, *each))
        return rewrites.without_small_products(product, *arrays)

    np.testing.assert_allclose(rewritten(*arrays), np.einsum(pattern, *arrays))
    assert ("dot_general" in str(jax.make_jaxpr(rewritten)(*arrays))) == ("z" in pattern)
