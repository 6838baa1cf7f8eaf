"""`fit` and `load`: each hands its argument to the front end that knows it."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, overload

from platewise.errors import ModelError

if TYPE_CHECKING:
    from platewise.fitting.methods import Method
    from platewise.interop.numpyro_model import NumPyroModel
    from platewise.interop.result import HierarchyFit
    from platewise.io.files import PathLike
    from platewise.mixed.result import MixedFit
    from platewise.model.groups import Groups
    from platewise.model.hierarchy import Hierarchy


@overload
def fit(model: str, data: Any, **options: Any) -> "MixedFit": ...
@overload
def fit(model: "Hierarchy", data: "Groups", **options: Any) -> "HierarchyFit": ...
@overload
def fit(model: "NumPyroModel", data: Any, **options: Any) -> "HierarchyFit": ...
def fit(  # pyright: ignore[reportInconsistentOverload]
    model: "str | Hierarchy | NumPyroModel",
    data: Any,
    *,
    family: str | None = None,
    ml: bool = False,
    method: "Method | str | None" = None,
    batch_size: int | None = None,
    seed: int = 0,
    progress: Callable[[str, int, int], None] | None = None,
) -> "MixedFit | HierarchyFit":
    """Fit a model. With no options it chooses its own effort, and ends with a verdict.

    Args:
        model: A formula such as `"y ~ x + (1 + x | g)"`, a `Hierarchy`, or the result of
            `from_numpyro`.
        data: For a formula, a pandas, Polars or Arrow table, a dictionary of columns, or the
            path of a CSV or Parquet file. For a `Hierarchy`, its `Groups`. For a NumPyro model,
            a dictionary or a tuple of its arguments, or a data frame with them as columns.
        family: For a formula: `gaussian` (the default), `bernoulli`, `binomial` or `poisson`.
        ml: Maximise the marginal likelihood, with no priors, instead of finding the posterior.
        method: A bound such as `LocalIW(16)`, or its name. The fit maximises it and stops there,
            with no correction.
        batch_size: The number of groups in a minibatch, for the ELBO and the local bounds.
            Without a `method`, minibatches only find the starting point of the default fit.
        seed: Seeds every draw. The same seed gives the same fit.
        progress: Called with a stage's name, the work done in its current pass, and the total.

    Raises:
        PlatewiseError: If the model, the data or an option cannot be used.
    """
    options = {"method": method, "batch_size": batch_size, "progress": progress}
    if isinstance(model, str):
        from platewise.io.table import Table

        # Reading releases the interpreter, so it runs beside the slow import of JAX.
        with ThreadPoolExecutor(1) as thread:
            table = thread.submit(lambda: Table.read(data, model).prepared())
            from platewise.mixed import families, fitting, formula

            parsed = formula.parse(model)
            chosen = families.named("gaussian" if family is None else family)
        return fitting.fit(parsed, table.result(), chosen, ml=bool(ml), seed=seed, **options)

    from platewise.interop import hierarchy

    if family is not None:
        raise ModelError("Only a formula takes a family. Other models have their own likelihood.")
    if isinstance(model, hierarchy.Hierarchy):
        return hierarchy.fit(model, data, ml=bool(ml), seed=seed, **options)

    from platewise.interop import numpyro_model

    if not isinstance(model, numpyro_model.NumPyroModel):
        raise ModelError(
            "The model must be a formula, a Hierarchy or the result of from_numpyro, not "
            f"{type(model).__name__}."
        )
    return numpyro_model.fit(model, data, ml=bool(ml), seed=seed, **options)


def load(path: "PathLike") -> "MixedFit":
    """Read a fit that `save` wrote. Nothing in the file is run as code."""
    from platewise.mixed import result

    return result.load(path)
