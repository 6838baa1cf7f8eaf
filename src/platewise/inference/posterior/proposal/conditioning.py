"""Learn the coefficients' Gaussian given the scales, from gradients of the density alone."""

import numpy as np
lazy from jaxtyping import Bool, Float

from platewise.inference.posterior.proposal import skewed, smoothing
from platewise.inference.posterior.proposal.conditional import Conditional, Gaussians, Scales
from platewise.inference.posterior.proposal.skewed import Matrix, Skewed, Values, Vector
from platewise.montecarlo import lattice, weights
from platewise.montecarlo.adaptation import ValueAndGradient

_DIFFERENCE = 0.1
# The squares of the changes in log precision, summed, that a fixed Gaussian can bear.
_NEGLIGIBLE = 0.1
# Beyond `max_scales`, a funnel is followed only if their fourth powers sum to more than this.
_STRONG = 2.0
# An axis whose log precision changes by more than this may also turn.
_GOVERNED = 0.25
_ROUNDS, _REFINEMENTS, _CENTRINGS = 3, 4, 6
_UNSETTLED = 0.15
# Scales this many nats below the best hold no mass that matters.
_IRRELEVANT = 14.0
# Below this many effective points, weights say too little to move a proposal, and gradients do.
_MIN_WEIGHTED = 8


def learn(
    rng: np.random.Generator,
    target: ValueAndGradient,
    mode: Vector,
    covariance: Matrix,
    is_scale: Bool[np.ndarray, " dimension"],
    *,
    max_scales: float,
) -> tuple[Conditional, Skewed]:
    """Return the map, and a first proposal for its points, from the Gaussian at the mode."""
    is_scale = is_scale if is_scale.any() else ~is_scale
    order, size = np.argsort(is_scale, kind="stable"), int(np.sum(~is_scale))
    mode, covariance = mode[order], covariance[np.ix_(order, order)]
    of_scales = covariance[size:, size:]
    regression = np.linalg.solve(of_scales, covariance[size:, :size])
    root = _root(covariance[:size, :size] - covariance[:size, size:] @ regression)

    def fixed(rotation: np.ndarray, dense: int = 0) -> Conditional:
        slopes = np.linalg.solve(root @ rotation, regression.T).T
        moments = smoothing.linear(
            mode[size:], np.pad(slopes, [(0, 0), (0, size + dense**2 - dense)])
        )
        return Conditional(
            order=order,
            centre=mode[:size],
            axes=root @ rotation,
            rotation=rotation,
            num_dense=dense,
            moments=moments,
        )

    found, proposal = fixed(np.eye(size)), skewed.symmetric(mode[size:], of_scales)
    if size:
        rotation, dense, squares = _axes(target, found, proposal)
        found = fixed(rotation, dense)
        proposal = _centred(rng, target, found, proposal)
        if len(of_scales) <= max_scales:
            is_worthwhile = squares.sum() > _NEGLIGIBLE
        else:
            is_worthwhile = squares @ squares > _STRONG
        if is_worthwhile:
            found, proposal = _follow_scales(rng, target, found, proposal)
    return found, skewed.after_standard(size, proposal)


def _axes(
    target: ValueAndGradient, conditional: Conditional, proposal: Skewed
) -> tuple[np.ndarray, int, np.ndarray]:
    """Return axes that the scales stretch, how many of the first they also turn, and how far."""
    count = len(proposal.mean)
    # Unequal steps set apart the directions that different scales govern.
    step = np.minimum(proposal.scale, 1) * np.linspace(2, 1.3, count)
    # Correlated effects have at least three scales, whose changes can cancel in any one step.
    signs = [1, (-1) ** np.arange(count), (-1) ** (np.arange(count) // 2)] if count > 2 else [1]
    logs = [_log_precision(target, conditional, proposal.location + x * step) for x in signs]
    squares, axes = np.linalg.eigh(np.mean([each @ each for each in logs], axis=0))
    governed = int(np.sum(squares > _GOVERNED**2))
    dense = min(governed, 6 if count < 7 else 14) if count > 2 and governed > 1 else 0
    turned, rest = np.split(axes[:, ::-1], [dense], axis=1)
    rest = rest @ np.linalg.eigh(rest.T @ logs[0] @ rest)[1]
    return np.hstack([turned, rest]), dense, squares


def _root(covariance: np.ndarray) -> np.ndarray:
    """Take the symmetric root, which keeps each axis close to one coefficient."""
    sd = np.sqrt(np.maximum(np.diag(covariance), 1e-300))
    return sd[:, None] * _spectral(covariance / np.outer(sd, sd), np.sqrt, 1e-14)


def _spectral(matrix: Matrix, function: np.ufunc, least: float, most: float = np.inf) -> Matrix:
    """Apply a function to the eigenvalues of a matrix's symmetric part, once they are clipped."""
    values, vectors = np.linalg.eigh((matrix + matrix.T) / 2)
    return vectors * function(np.clip(values, least, most)) @ vectors.T


def _log_precision(
    target: ValueAndGradient, conditional: Conditional, scales: np.ndarray
) -> np.ndarray:
    """Measure the log precision along the axes at some scales, by differences of the gradient."""
    size = len(conditional.centre)
    steps = _DIFFERENCE * np.eye(size + 1, size, -1)
    theta = conditional.theta(steps, np.tile(scales, (size + 1, 1)))
    slopes = conditional.split(target(theta)[1])[0] @ conditional.axes
    return _spectral((slopes[0] - slopes[1:]) / _DIFFERENCE, np.log, 1e-4)


def _design(dense: int, size: int) -> np.ndarray:
    """Return rows of signs, with a Hadamard column for each dense axis and one for the rest."""
    hadamard = np.ones((1, 1))
    while len(hadamard) < dense + 2:
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]])
    return hadamard[:, np.minimum(np.arange(size), dense) + 1]


def _refined(
    rng: np.random.Generator,
    target: ValueAndGradient,
    conditional: Conditional,
    scales: Scales,
    old: Gaussians,
) -> tuple[Gaussians, Values, Scales, Values]:
    """Take a Newton step at each value of the scales, from gradients one sd from the mean.

    Random signs give the diagonal of a precision from one pair of gradients (Hutchinson's
    estimator), and the axes were chosen to leave little else.

    Returns:
        The Gaussians, the scales' marginal log density and its gradient, and the steps' sizes.
    """
    dense, (count, size) = conditional.num_dense, old.mean.shape
    signs = _design(dense, size)[:, None] * rng.choice([-1, 1], (count, size))
    theta = [conditional.theta(old.mean + old.times_root(each), scales) for each in signs]
    values, gradients = target(np.concatenate(theta))
    slopes, by_scale = (x.reshape(len(signs), count, -1) for x in conditional.split(gradients))
    slopes = np.array([old.times_root(each @ conditional.axes) for each in slopes])

    block = -np.einsum("kni,knj->nij", slopes[..., :dense], signs[..., :dense]) / len(signs)
    ratios, vectors = np.linalg.eigh((block + block.mT) / 2)
    ratios = np.clip(np.hstack([ratios, -np.mean(slopes * signs, axis=0)[:, dense:]]), 1 / 30, 1e4)
    logs = -np.log(ratios) / 2
    change = Gaussians(0 * old.mean, vectors * logs[:, None, :dense] @ vectors.mT, logs[:, dense:])
    slope = np.clip(change.times_root(slopes.mean(axis=0)), -30, 30)
    mean = old.mean + old.times_root(change.times_root(slope))
    product = [
        old.times_root(change.times_root(np.tile(x, (count, 1)))) for x in np.eye(dense, size)
    ]
    left, singular, _ = np.linalg.svd(
        np.reshape(product, (dense, count, size)).T[:dense].swapaxes(0, 1)
    )
    new = Gaussians(mean, left * np.log(singular)[:, None] @ left.mT, old.log_sd + change.log_sd)

    # To second order, this is what the density at the old points lacks of the new Gaussian's.
    gain = np.sum(slope**2 + ratios - 1, axis=1) / 2
    moved = np.mean(slope**2 + 2 * logs**2, axis=1)
    log_density = values.reshape(len(signs), count).mean(axis=0) + new.log_volume
    return new, log_density + np.minimum(gain, size), by_scale.mean(axis=0), moved


def _measure(
    rng: np.random.Generator, target: ValueAndGradient, conditional: Conditional, scales: Scales
) -> tuple[Float[np.ndarray, "points moments"], Values, Scales, bool]:
    """Return the moments at some scales, and their marginal log density with its gradient.

    Also tell whether the moments are noisy. Two Newton steps settle any that are Gaussian.
    """
    gaussians, active = conditional.given(scales), np.arange(len(scales))
    values, gradients = np.empty(len(scales)), np.empty_like(scales)
    is_noisy = False
    for number in range(_REFINEMENTS):
        is_noisy |= number >= 2 and len(active) > _UNSETTLED * len(scales)
        old = Gaussians(*(each[active] for each in gaussians))
        new, values[active], gradients[active], moved = _refined(
            rng, target, conditional, scales[active], old
        )
        for whole, part in zip(gaussians, new, strict=True):
            whole[active] = part
        if not len(active := active[(moved > 0.15) & np.isfinite(values[active])]):
            break
    return gaussians.flat(), values, gradients, is_noisy


def _centred(
    rng: np.random.Generator, target: ValueAndGradient, conditional: Conditional, proposal: Skewed
) -> Skewed:
    """Move towards the scales' marginal mode. Many coefficients put the joint one far from it."""
    root, here = proposal.root, proposal.location
    _, [value], [gradient], _ = _measure(rng, target, conditional, here[None])
    step = root.T @ gradient
    for _ in range(_CENTRINGS):
        if np.abs(step).max() < 0.5:
            break
        there = here + root @ step / max(np.abs(root @ step).max(), 1)
        _, [new], [gradient], _ = _measure(rng, target, conditional, there[None])
        if new > value:
            here, value, step = there, new, root.T @ gradient
        else:
            step = step / 2
    return proposal._replace(location=here)


def _follow_scales(
    rng: np.random.Generator, target: ValueAndGradient, conditional: Conditional, proposal: Skewed
) -> tuple[Conditional, Skewed]:
    """Regress the moments on scales that reach well into the tails, and adapt their proposal."""
    size, rounds = len(proposal.mean), []
    outward = 1 + 1 / np.sqrt(size)
    for _ in range(_ROUNDS + (size > 6)):
        standard = lattice.normal_points(rng, min(16 + 8 * size, 64), size)
        scales, log_volume = skewed.forward(proposal, outward * standard)
        moments, values, gradients, is_noisy = _measure(rng, target, conditional, scales)
        if (finite := np.isfinite(values)).sum() <= size + 2:
            break
        rounds.append((scales, moments, values))
        shares = weights.normalise(values + log_volume + np.sum(standard**2, axis=1) / 2)
        if weights.effective_size(shares) >= _MIN_WEIGHTED:
            proposal = skewed.refit(proposal, scales, shares)
        else:
            proposal = _by_gradients(proposal, scales[finite], gradients[finite])
        scales, moments, values = map(np.concatenate, zip(*rounds, strict=True))
        kept = values >= min(values.max() - _IRRELEVANT - size, np.median(values[values > -np.inf]))
        smooth = smoothing.fit(scales[kept], moments[kept], is_noisy=is_noisy)
        conditional = conditional._replace(moments=smooth)
    return conditional, proposal


def _by_gradients(proposal: Skewed, scales: Scales, gradients: Scales) -> Skewed:
    """Take a bounded step towards the Gaussian whose gradient fits these best."""
    root, centre = proposal.root, scales.mean(axis=0)
    standard, slopes = np.linalg.solve(root, (scales - centre).T).T, gradients @ root
    # A few points lie against a wall of the density, and would decide the fit.
    lengths = np.linalg.norm(slopes, axis=1, keepdims=True)
    slopes = slopes / np.maximum(lengths / (2 * np.median(lengths)), 1)
    hessian = np.linalg.lstsq(standard, slopes - slopes.mean(axis=0))[0]
    covariance = _spectral(-hessian, np.reciprocal, 0.3, 4.0)
    step = np.clip(covariance @ slopes.mean(axis=0), -2, 2)
    return skewed.symmetric(centre + root @ step, root @ covariance @ root.T)
