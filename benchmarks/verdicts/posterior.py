"""The posterior of a hard problem under the default priors, sharing no code with platewise.

A Gaussian or lognormal response has an exact one. Others get many chains of Hamiltonian Monte
Carlo, whose moves take turns between centred and non-centred effects (Yu and Meng, 2011): each
form mixes in the end of the funnel where the other sticks. The chains share their warm-up alone.
"""

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.diagnostics import split_gelman_rubin
from numpyro.distributions import LKJCholesky
from numpyro.distributions.transforms import CorrCholeskyTransform
from reference import hard_gaussian, hard_marginals
from reference.hard_problems import Problem, Recipe
from scipy.stats import norm, rankdata

from benchmarks.verdicts import likelihoods
from benchmarks.verdicts.likelihoods import Response, half_student

CHAINS, LEAPS = 2 * hard_marginals.BATCHES, 10
# Each window of the warm-up ends with a new mass matrix. Then the step alone is tuned.
WINDOWS, LAST_WINDOW = (15, 15, 15, 20, 30, 40), 40
# Only chains that fail their checks go on past the usual rounds.
ROUND, USUAL_ROUNDS, MAX_ROUNDS = 800, 5, 15
ENOUGH_DRAWS, ENOUGH_WIDTH_ERROR = 4000, 0.03


class _Data(NamedTuple):
    """`design` has the columns of the coefficients, and then those of each factor's effects."""

    response: Response
    design: Array
    widths: Array
    means: Array


class _Parts(NamedTuple):
    """A chain's vector. `scales` are logs, and `effects` has each factor's, group by group."""

    coefficients: Array
    scales: Array
    correlations: Array
    extras: Array
    effects: list[Array]


def _sizes(recipe: Recipe) -> list[int]:
    size = recipe.effects
    sizes = [recipe.fixed, size + len(recipe.levels) - 1, size * (size - 1) // 2]
    return [
        *sizes,
        likelihoods.count_extras(recipe),
        recipe.levels[0] * size,
        *recipe.levels[1:],
    ]


def _split(recipe: Recipe, vector: Array) -> _Parts:
    parts = jnp.split(vector, np.cumsum(_sizes(recipe))[:-1])
    effects = [
        each.reshape(count, -1) for each, count in zip(parts[4:], recipe.levels, strict=True)
    ]
    return _Parts(*parts[:4], effects)


def _roots(recipe: Recipe, parts: _Parts, unit: Array) -> tuple[list[Array], Array, Array]:
    """Return each factor's Cholesky factor, and the correlations with their log prior."""
    size, sd = recipe.effects, jnp.exp(parts.scales) * unit
    root, log_prior = jnp.eye(1), 0.0
    if size > 1:
        transform = CorrCholeskyTransform()
        root = transform(parts.correlations)
        log_prior = LKJCholesky(size, 2.0, validate_args=False).log_prob(root)
        log_prior += transform.log_abs_det_jacobian(parts.correlations, root)
    roots = [sd[:size, None] * root, *sd[size:, None, None]]
    return roots, (root @ root.T)[np.triu_indices(size, 1)], log_prior


def _standardised(effects: Array, root: Array) -> Array:
    """Solve by substitution, which for so small a matrix is far cheaper than LAPACK."""
    columns = []
    for j, row in enumerate(root):
        known = sum(row[k] * column for k, column in enumerate(columns))
        columns.append((effects[:, j] - known) / row[j])
    return jnp.stack(columns, axis=1)


def _log_density(recipe: Recipe, data: _Data, centred: Array, vector: Array) -> tuple:
    """Also return the parameters, and the vector in the other form of each factor's effects."""
    parts, unit = _split(recipe, vector), data.response.unit
    roots, correlations, total = _roots(recipe, parts, unit)
    beta = parts.coefficients * unit
    beta = beta.at[0].add(data.response.centre - data.means @ beta[1:])
    widths = jnp.concatenate([data.widths[: len(root)] for root in roots])
    total += half_student(parts.scales - jnp.log(widths))
    total -= jnp.sum((parts.coefficients / data.widths) ** 2) / 2
    effects, others = [], []
    for free, root, is_centred in zip(parts.effects, roots, centred, strict=True):
        standard, scaled = _standardised(free, root), jnp.sum(free[:, None] * root[None], axis=2)
        total -= jnp.sum(jnp.where(is_centred, standard, free) ** 2) / 2
        total -= is_centred * len(free) * jnp.log(root.diagonal()).sum()
        effects.append(jnp.where(is_centred, free, scaled).ravel())
        others.append(jnp.where(is_centred, standard, scaled).ravel())
    eta = data.design @ jnp.concatenate([beta, *effects])
    rows, extras = likelihoods.log_density(recipe, data.response, eta, parts.extras)
    if recipe.family == "ordinal":
        beta, extras = beta[1:], jnp.r_[0, extras.cumsum()] - beta[0]
    reported = jnp.concatenate([beta, jnp.exp(parts.scales) * unit, correlations, extras])
    return total + rows, (reported, jnp.concatenate([*parts[:4], *others]))


@functools.partial(jax.jit, static_argnums=0)
def _trajectories(
    recipe: Recipe, data: _Data, centred: Array, root: Array, *start: Array
) -> tuple[Any, Any]:
    """Return every chain's energy, vector, parameters and other form, at both ends of its path."""
    density = functools.partial(_log_density, recipe, data, centred)
    vectors, momenta, steps = start

    def leap(state: tuple, kick: Array) -> tuple:
        vectors, momenta = state
        (value, found), slope = jax.vmap(jax.value_and_grad(density, has_aux=True))(vectors)
        force = steps * (slope @ root)
        energy = jnp.sum((momenta + kick * force) ** 2, axis=1) / 2 - value
        momenta += (kick + 0.5) * force
        return (vectors + steps * (momenta @ root.T), momenta), (energy, vectors, *found)

    _, path = jax.lax.scan(leap, (vectors, momenta), np.r_[0, [0.5] * LEAPS])
    return [each[0] for each in path], [each[-1] for each in path]


@dataclasses.dataclass
class _Move:
    """Which factors it centres, the root of its inverse mass matrix, and its typical step."""

    centred: np.ndarray
    root: np.ndarray
    step: float = 0.05


def _by_chains(problem: Problem) -> dict[str, Any]:
    recipe, y, x, groups = problem
    rng, sizes = np.random.default_rng(0), _sizes(recipe)
    columns = [
        (np.eye(count)[group][:, :, None] * x[:, None, :size]).reshape(len(y), -1)
        for count, group, size in zip(recipe.levels, groups, (recipe.effects, 1), strict=False)
    ]
    widths, means = 2.5 / np.r_[1, x[:, 1:].std(axis=0, ddof=1)], x[:, 1:].mean(axis=0)
    data = jax.device_put(_Data(Response.of(recipe, y), np.c_[x, *columns], widths, means))
    shape = Recipe(recipe.family, len(y), recipe.levels, (), fixed=recipe.fixed)
    shape = shape._replace(effects=recipe.effects, link=recipe.link)
    forms = np.array(list(itertools.product([False, True], repeat=len(groups))))
    moves = [_Move(centred, np.eye(sum(sizes))) for centred in forms]
    vectors, last = rng.uniform(-0.3, 0.3, (CHAINS, sum(sizes))), moves[0]
    others = vectors

    def advance(move: _Move) -> tuple[np.ndarray, float]:
        nonlocal vectors, others, last
        changed = np.repeat(np.r_[[False] * 4, move.centred != last.centred], sizes)
        # A few short steps let a chain into, and out of, places of high curvature.
        steps = move.step * rng.uniform(0.05, 1.5, (CHAINS, 1))
        start = np.where(changed, others, vectors), rng.normal(size=vectors.shape), steps
        old, new = jax.device_get(_trajectories(shape, data, move.centred, move.root, *start))
        with np.errstate(invalid="ignore"):
            chances = np.exp(np.minimum(old[0] - new[0], 0))
        chances = np.where(np.isfinite(new[0]), chances, 0)
        accepted = (rng.random(CHAINS) < chances)[:, None]
        vectors, reported, others = map(np.where, [accepted] * 3, new[1:], old[1:], strict=True)
        last = move
        return reported, chances.mean()

    def tune(window: int) -> list[list[np.ndarray]]:
        visited = [[] for _ in moves]
        for turn, (move, seen) in itertools.product(
            range(window), zip(moves, visited, strict=True)
        ):
            move.step *= np.exp(3 * (advance(move)[1] - 0.8) / np.sqrt(1 + turn))
            seen.append(vectors)
        return visited

    for window in WINDOWS:
        for move, seen in zip(moves, tune(window), strict=True):
            cov = np.cov(np.concatenate(seen[window // 3 :]).T)
            move.root = np.linalg.cholesky(cov + 0.1 / window * np.diag(cov.diagonal()))
            move.step = max(move.step, 0.1)
    tune(LAST_WINDOW)
    draws = []
    for done in range(1, MAX_ROUNDS + 1):
        draws += [advance(move)[0] for move in itertools.islice(itertools.cycle(moves), ROUND)]
        found = hard_marginals.of_draws(np.concatenate(chains := np.stack(draws, axis=1)))
        is_close = np.all(found.width_error <= ENOUGH_WIDTH_ERROR * (found.upper - found.lower))
        is_enough = (is_close and found.effective_draws >= ENOUGH_DRAWS) or done >= USUAL_ROUNDS
        if is_enough and (checks := _checks(chains, found))["passed"]:
            break
    return found.rounded() | checks


def _checks(chains: np.ndarray, found: hard_marginals.Marginals) -> dict[str, Any]:
    flat = np.concatenate(chains)
    ranked = norm.ppf((rankdata(flat, axis=0) - 0.5) / len(flat)).reshape(chains.shape)
    r_hat, size = split_gelman_rubin(ranked).max(), found.effective_draws
    passed = bool(r_hat <= 1.02 and found.is_precise)
    return {"r_hat": round(float(r_hat), 3), "effective_draws": int(size), "passed": passed}


def posterior(problem: Problem) -> dict[str, Any]:
    """Return the `Marginals` as lists, any diagnostics, and whether those `passed`."""
    recipe, y, x, groups = problem
    if recipe.family not in ("gaussian", "lognormal"):
        with jax.enable_x64():
            return _by_chains(problem)
    lognormal = recipe.family == "lognormal"
    found = hard_gaussian.posterior(y, x, *groups, effects=recipe.effects, lognormal=lognormal)
    return found.rounded() | {"passed": found.is_precise}
