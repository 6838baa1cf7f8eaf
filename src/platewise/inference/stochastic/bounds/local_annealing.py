"""The local annealed bound: each group's draw is moved towards its posterior by a few steps."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from platewise.inference.stochastic.batch_density import BatchDensity
from platewise.inference.stochastic.bounds.local_importance import BoundDraw, log_ratio
from platewise.inference.stochastic.proposals.gaussian import Gaussian
from platewise.montecarlo.uncorrected_annealing import Schedule, anneal


def local_annealed_bound(
    density: BatchDensity,
    q: Gaussian,
    noise: Float[Array, "size draws slots"],
    schedule: Schedule,
    *,
    is_learned: bool,
) -> BoundDraw:
    """Draw, for each group, the log weight of uncorrected Hamiltonian annealing,

        log w = log p(z_K, y | theta) - log q(z_0 | theta) + sum_k log N(r'_k) / N(r_k).

    z_0 is a draw of q, and the kth leapfrog step, on q^(1 - beta_k) p^beta_k, takes the momentum
    from r_k to r'_k. The mean of w is p(y | theta) (Geffner and Domke, "MCMC Variational Inference
    via Uncorrected Hamiltonian Annealing"). The steps are taken where q is standard normal. The
    first draw of the noise gives z_0, and the other K refresh the momentum.
    """
    run = anneal(
        jnp.moveaxis(noise[:, 1:], 1, 0),
        lambda points: log_ratio(density, q, points[:, None])[0],
        noise[:, 0],
        schedule,
        jnp.exp(schedule.log_step)[:, None] * density.filled[None],
    )
    control = control_variate(q, run.shadow, run.shares, density.filled) if is_learned else 0
    return BoundDraw(
        value=jnp.sum(run.log_weights),
        z=q.place(run.end[:, None]),
        log_weights=run.log_weights[None],
        surrogate=jnp.sum(run.surrogate + control),
        refused=run.refused,
    )


def control_variate(
    q: Gaussian, shadow: Array, shares: Float[Array, " points"], filled: Array
) -> Float[Array, " slots"]:
    """Return terms whose gradient has mean zero, and cancels the noise of annealing from q."""
    return shares @ q.score(shadow) * filled
