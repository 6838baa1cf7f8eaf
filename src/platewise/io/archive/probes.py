"""What a user's code gave at a few inputs, by which a file knows that code again.

A hash of the source would change with a comment and miss a changed constant elsewhere, and one of
the traced program would change with JAX. Outputs do neither. Each kind of fit gives `record` and
`check` the same function of the stored inputs.
"""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
lazy import jax

from platewise.errors import ModelError, brief, listed
from platewise.io.archive.container import Arrays

COUNT = 16
# A hundred times what single precision loses in a deep network.
TOLERANCE = 1e-4

_FLOOR = 1e-3
# Near overflow, whether a value is finite depends on the hardware.
_MAX_COMPARED = 1e30
_MAX_ROWS_EXAMINED = 10_000

Code = Callable[[Arrays], Any]
"""Takes arrays by name, and returns arrays by name."""


def record(name: str, code: Code, inputs: Arrays, *, warn: bool = True) -> Arrays:
    """Return the arrays of a file that hold some inputs, and the code's outputs at them.

    That the code cannot take made-up inputs is no reason to lose a fit, so it then has no outputs.
    """
    arrays = {f"probe.{name}.inputs.{key}": x for key, x in inputs.items()}
    try:
        return arrays | {f"probe.{name}.outputs.{key}": x for key, x in _run(code, inputs).items()}
    except Exception as error:
        if warn:
            cause = f"at made-up inputs, it fails with {brief(error)}"
            message = f"Your code cannot be checked on loading: {cause}."
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return arrays


def check(name: str, code: Code, arrays: Arrays, what: str, tolerance: float = TOLERANCE) -> None:
    """Refuse code whose outputs differ from those recorded by over a share of their usual size."""
    if not (expected := _under(f"probe.{name}.outputs.", arrays)):
        return
    refusal = f"{what} is not the one that was fitted"
    try:
        found = _run(code, _under(f"probe.{name}.inputs.", arrays))
    except Exception as error:
        raise ModelError(f"{refusal}: it fails with {brief(error)}.") from error
    if changed := found.keys() ^ expected.keys():
        raise ModelError(f"{refusal}: only one of them has {listed(sorted(changed))}.")
    if changed := [key for key in found if not _agree(expected[key], found[key], tolerance)]:
        raise ModelError(f"{refusal}: it gives other values of {listed(changed)}.")


def at_each(function: Callable[[dict[str, Any]], Any], *, double: bool = True) -> Code:
    """Make code of a JAX function of one point, whose inputs are stacked on their first axis."""
    # It runs too little to repay optimising.
    program = jax.jit(jax.vmap(function), compiler_options={"xla_backend_optimization_level": 0})

    def code(inputs: Arrays) -> Any:
        exact = jax.default_matmul_precision("highest")
        with jax.enable_x64(double), jax.numpy_rank_promotion("allow"), exact:
            return jax.tree.map(np.asarray, program(inputs))

    return code


@np.errstate(all="ignore")
def synthetic_rows(rows: np.ndarray, seed: int, count: int = COUNT) -> np.ndarray:
    """Make up rows from only the mean, the sd and the range of each column.

    The first two are the mean, which lies in any convex support, rounded down and then up if the
    rows are whole numbers. The rest are scattered about it.
    """
    values = np.ma.masked_invalid(rows[:: 1 + len(rows) // _MAX_ROWS_EXAMINED].astype(float))
    statistics = values.mean(0), values.std(0), values.min(0), values.max(0)
    mean, sd, low, high = (np.ma.filled(each, 0)[None] for each in map(np.ma.array, statistics))
    noise = np.random.default_rng(seed).standard_normal((count, *rows.shape[1:]))
    noise[:2] = 0
    made = mean + 1.5 * sd * noise
    if np.ma.allequal(values, values.round()):
        made[:1], made[1:2] = np.floor(mean), np.ceil(mean)
        made, mean = made.round(), mean.round()
    made = np.where((low <= made) & (made <= high), made, mean)
    return made if rows.dtype.kind == "f" else made.astype(rows.dtype)


def synthetic_array(array: np.ndarray, seed: int) -> np.ndarray:
    """Make up a whole array. One that could be a covariance, or its factor, still could be."""
    if not array.size:
        return array
    if array.shape == (len(array),) * 2 and array.dtype.kind == "f" and (np.diag(array) > 0).all():
        return np.eye(len(array), dtype=array.dtype) * np.diag(array).mean()
    return synthetic_rows(array, seed, len(array))


def _under(prefix: str, arrays: Mapping[str, np.ndarray]) -> Arrays:
    return {key.removeprefix(prefix): x for key, x in arrays.items() if key.startswith(prefix)}


@np.errstate(all="ignore")
def _run(code: Code, inputs: Arrays) -> Arrays:
    outputs = code({name: array.copy() for name, array in inputs.items()})
    return {name: np.array(values, float, ndmin=1) for name, values in outputs.items()}


@np.errstate(all="ignore")
def _agree(old: np.ndarray, new: np.ndarray, tolerance: float) -> bool:
    if old.shape != new.shape:
        return False
    usable = np.abs(old) < _MAX_COMPARED
    sizes = np.abs(old[usable])
    usual = max(np.median(sizes), _FLOOR) if sizes.size else 0
    return bool(np.all(np.abs(new - old)[usable] <= tolerance * (sizes + usual)))
