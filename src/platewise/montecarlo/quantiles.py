"""Normal, Student's t and gamma probabilities and quantiles, under SciPy's names.

Importing `scipy.special` takes longer than a small fit. The normal's functions are exact to
rounding. The others interpolate in a table of normal scores, which is good to seven digits out to
tails of 1e-20.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, SupportsFloat, cast

import numpy as np
from numpy.polynomial import Chebyshev
lazy from scipy import special

# Numerators and denominators of algorithm AS 241 (Wichura, 1988), highest power first.
# fmt: off
_CENTRE = (
    (2509.0809287301227, 33430.57558358813, 67265.7709270087, 45921.95393154987,
     13731.69376550946, 1971.5909503065513, 133.14166789178438, 3.3871328727963665),
    (5226.495278852854, 28729.085735721943, 39307.89580009271, 21213.794301586597,
     5394.196021424751, 687.1870074920579, 42.31333070160091, 1.0),
)
_TAIL = (
    (7.745450142783414e-4, 0.022723844989269184, 0.2417807251774506, 1.2704582524523684,
     3.6478483247632045, 5.769497221460691, 4.630337846156546, 1.4234371107496835),
    (1.0507500716444169e-9, 5.475938084995345e-4, 0.015198666563616457, 0.14810397642748008,
     0.6897673349851, 1.6763848301838038, 2.053191626637759, 1.0),
)
_FAR_TAIL = (
    (2.0103343992922881e-7, 2.7115555687434876e-5, 0.0012426609473880784, 0.026532189526576124,
     0.29656057182850487, 1.7848265399172913, 5.463784911164114, 6.657904643501103),
    (2.0442631033899397e-15, 1.421511758316446e-7, 1.8463183175100548e-5, 7.868691311456133e-4,
     0.014875361290850615, 0.1369298809227358, 0.599832206555888, 1.0),
)
# fmt: on
_NUM_PANELS = 1536
# A table reaches out to where the log density has fallen by about this much.
_DEPTH = 75.0
_NUM_INTERPOLATED = 24
_uses_scipy = contextvars.ContextVar("uses_scipy", default=False)


@contextlib.contextmanager
def from_scipy() -> Iterator[None]:
    """Use SciPy's own functions, whose import is quicker than hundreds of tables."""
    with _uses_scipy.set(True):
        yield


def _or_scipys[Function: Callable[..., Any]](function: Function) -> Function:
    def chosen(*arguments: Any) -> Any:
        return (getattr(special, function.__name__) if _uses_scipy.get() else function)(*arguments)

    return cast("Function", functools.wraps(function)(chosen))


def ndtr(x: Any) -> Any:
    """Return the standard normal distribution function."""
    scaled = np.asarray(x, float) * -math.sqrt(0.5)
    return np.fromiter(map(math.erfc, scaled.ravel().tolist()), float).reshape(scaled.shape) / 2


@np.errstate(divide="ignore", invalid="ignore")
def ndtri(p: Any) -> Any:
    """Return the standard normal quantile."""

    def ratio(polynomials: tuple[tuple[float, ...], ...], x: np.ndarray) -> np.ndarray:
        powers = np.ones((len(polynomials[0]), len(x)))
        for higher, lower in zip(powers[-2::-1], powers[::-1], strict=False):
            np.multiply(lower, x, out=higher)
        return np.divide(*np.array(polynomials) @ powers)

    flat = np.asarray(p, float).ravel()
    offset = flat - 0.5
    found = offset * ratio(_CENTRE, 0.180625 - offset**2)
    if len(outer := np.flatnonzero(np.abs(offset) > 0.425)):
        root = np.sqrt(-np.log(np.minimum(flat[outer], 1 - flat[outer])))
        size = ratio(_TAIL, root - 1.6)
        if (is_far := root > 5).any():
            size[is_far] = ratio(_FAR_TAIL, root[is_far] - 5)
        found[outer] = np.copysign(np.where(np.isinf(root), root, size), offset[outer])
    return found.reshape(np.shape(p))[()]


@_or_scipys
def stdtr(df: SupportsFloat, t: Any) -> Any:
    """Return the distribution function of Student's t."""
    return ndtr(_student(float(df)).score(np.arcsinh(t)))


@_or_scipys
def stdtrit(df: Any, p: float) -> Any:
    """Return one quantile of Student's t, for any number of degrees of freedom."""
    score = ndtri(p)

    def exact(dfs: np.ndarray) -> np.ndarray:
        return np.array([_student(x).point(score) if x > 0 else np.nan for x in dfs.tolist()])

    distinct, place = np.unique(np.asarray(df, float), return_inverse=True)
    is_smooth = distinct >= 1
    found = np.empty(len(distinct))
    if is_smooth.sum() > _NUM_INTERPOLATED:
        # Each prediction has its own degrees of freedom.
        curve = Chebyshev.interpolate(lambda x: exact(1 / x), _NUM_INTERPOLATED, domain=[0, 1])
        found[is_smooth] = curve(1 / distinct[is_smooth])
        found[~is_smooth] = exact(distinct[~is_smooth])
    else:
        found[:] = exact(distinct)
    return np.sinh(found[place]).reshape(np.shape(df))[()]


def gammaincinv(shape: SupportsFloat, p: Any) -> Any:
    """Return the quantile of a gamma variable of unit scale."""
    return shape * np.exp(_gamma(float(shape)).point(ndtri(p)))


@_or_scipys
def chdtri(df: SupportsFloat, p: Any) -> Any:
    """Return the value that a chi-square variable exceeds with probability p."""
    return df * np.exp(_gamma(float(df) / 2).point(-ndtri(p)))


class _Table(NamedTuple):
    """Points u, the normal scores z of their probabilities, and du / dz."""

    points: np.ndarray
    scores: np.ndarray
    slopes: np.ndarray

    def point(self, score: Any) -> Any:
        return _hermite(score, self.scores, self.points, self.slopes)

    def score(self, point: Any) -> Any:
        return _hermite(point, self.points, self.scores, 1 / self.slopes)


@functools.lru_cache(128)
def _student(df: float) -> _Table:
    """Tabulate arcsinh(t), whose tails are exponential."""
    df = min(df, 1e15)
    reach = math.asinh(math.sqrt(df * math.expm1(min(2 * _DEPTH / df, 600))))

    def log_density(u: np.ndarray) -> np.ndarray:
        return np.log(np.cosh(u)) - (df + 1) / 2 * np.log1p(np.sinh(u) ** 2 / df)

    return _tabulate(log_density, -reach, reach)


@functools.lru_cache(128)
def _gamma(shape: float) -> _Table:
    """Tabulate the logarithm of a gamma variable over its mean."""
    shape = min(shape, 1e15)
    reach = math.sqrt(2 * _DEPTH / shape) + _DEPTH / shape
    return _tabulate(lambda u: shape * (u - np.expm1(u)), -reach, math.log1p(reach))


def _tabulate(log_density: Callable[[np.ndarray], np.ndarray], low: float, high: float) -> _Table:
    """Integrate from both ends by Gauss-Legendre panels, which widen in the tails."""
    points = np.sinh(np.linspace(math.asinh(low), math.asinh(high), _NUM_PANELS + 1))
    half = np.diff(points) / 2
    nodes = points[:-1] + half * (1 + math.sqrt(0.6) * np.array([[-1], [0], [1]]))
    masses = np.array([5, 8, 5]) / 9 @ np.exp(log_density(nodes)) * half
    total, points = masses.sum(), points[1:-1]
    below, above = np.cumsum(masses)[:-1], np.cumsum(masses[::-1])[-2::-1]
    scores = np.copysign(ndtri(np.minimum(below, above) / total), below - above)
    slopes = total * np.exp(-(scores**2) / 2 - log_density(points)) / math.sqrt(2 * math.pi)
    return _Table(points=points, scores=scores, slopes=slopes)


def _hermite(x: Any, knots: np.ndarray, values: np.ndarray, slopes: np.ndarray) -> Any:
    """Interpolate a rising function by cubics, and carry it on straight beyond the knots."""
    inside = np.clip(x, knots[0], knots[-1])
    at = np.clip(np.searchsorted(knots, inside) - 1, 0, len(knots) - 2)
    width, rise = knots[at + 1] - knots[at], values[at + 1] - values[at]
    s = (inside - knots[at]) / width
    bow = (1 - s) * (slopes[at] * width - rise) - s * (slopes[at + 1] * width - rise)
    return values[at] + s * (rise + (1 - s) * bow) + (x - inside) * slopes[at]
