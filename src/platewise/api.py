"""`fit`, `fit_many` and `load`: each hands its argument to the front end that knows it."""

import contextlib
import numbers
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

lazy import numpy as np
lazy import pandas as pd

from platewise.deep.spec import DeepLatent
from platewise.errors import FileError, ModelError, PlatewiseError
from platewise.inference.budget import Budget
from platewise.io import files
from platewise.io.files import PathLike
from platewise.io.tables.table_file import TableFile
from platewise.runtime.settings import patient_collector, usual_arithmetic
lazy from platewise.deep import fitting as training
lazy from platewise.deep import storage as deep_storage
lazy from platewise.deep.result import DeepFit
lazy from platewise.deep.summary import DeepSummary
lazy from platewise.inference.methods import AnyMethod
lazy from platewise.interop import hierarchy
lazy from platewise.interop.numpyro import numpyro_model
lazy from platewise.interop.numpyro.numpyro_model import NumPyroModel
lazy from platewise.interop.result import HierarchyFit
lazy from platewise.io import batches
lazy from platewise.io.archive import container
lazy from platewise.io.archive.container import Contents
lazy from platewise.io.resources import Resources
lazy from platewise.mixed import fitting
lazy from platewise.mixed import storage as mixed_storage
lazy from platewise.mixed.families import Family
lazy from platewise.mixed.formula import parser
lazy from platewise.mixed.many import fitting as many
lazy from platewise.mixed.many.shared import Shared
lazy from platewise.mixed.result import MixedFit
lazy from platewise.model.groups import Groups
lazy from platewise.model.hierarchy import Hierarchy
lazy from platewise.report import saved
lazy from platewise.report.progress import ProgressOption, reporting
lazy from platewise.report.summary import Summary
lazy from platewise.runtime.cluster import ALONE, Cluster
lazy from platewise.runtime.executor import Executor

# The argument of `load` that takes the user's code, for each kind of fit.
_CODE = {"mixed": "family", "deep": "decoder", "hierarchy": "model", "numpyro": "model"}


@overload
def fit(model: str, data: Any, **options: Any) -> MixedFit: ...
@overload
def fit(model: Hierarchy, data: Groups, **options: Any) -> HierarchyFit: ...
@overload
def fit(model: NumPyroModel, data: Any, **options: Any) -> HierarchyFit: ...
@overload
def fit(model: DeepLatent, data: Any, **options: Any) -> DeepFit: ...
@patient_collector()
@usual_arithmetic()
def fit(  # pyright: ignore[reportInconsistentOverload]
    model: str | Hierarchy | NumPyroModel | DeepLatent,
    data: Any,
    *,
    family: str | Family | None = None,
    link: str | None = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    weights: str | None = None,
    weight_type: str | None = None,
    priors: Mapping[str, Any] | None = None,
    prior_only: bool = False,
    ml: bool = False,
    reml: bool = False,
    method: AnyMethod | str | None = None,
    batch_size: int | None = None,
    epochs: int | None = None,
    minutes: float | None = None,
    learning_rate: float | Callable[[int], Any] | None = None,
    covariates: Any = None,
    drop: Sequence[str] | None = None,
    held_out: float | None = None,
    regularisation: float | None = None,
    start: DeepFit | None = None,
    checkpoint: PathLike | None = None,
    memory: float | None = None,
    cluster: Cluster | None = None,
    encoding: str | None = None,
    sheet: str | None = None,
    seed: int = 0,
    progress: ProgressOption = None,
) -> MixedFit | HierarchyFit | DeepFit:
    """Fit a model. With no options it chooses its own effort, and ends with a verdict.

    A formula such as `"y ~ x + (1 + x | g)"` takes a table or its path, a `Hierarchy` its `Groups`,
    the result of `from_numpyro` the model's arguments, and a `DeepLatent` an array or a table.
    docs/api.md says what each option means, and which of those take it.

    By default, `family` is `gaussian`, a `DeepLatent` is trained by `mcmc-em` with a tenth of its
    examples `held_out`, up to 256, and data beyond 2 gigabytes of `memory` wait on disk.

    Raises:
        PlatewiseError: If the model, the data or an option cannot be used.
    """
    _require_types(given := locals())
    given |= {"reml": bool(reml) or None, "prior_only": bool(prior_only) or None}
    texts = _chosen(given, "dispersion", "zero_inflation", "weights", "weight_type")
    mixed = _chosen(given, "family", "link", "priors", "reml", "prior_only")
    deep = _chosen(given, "covariates", "drop", "held_out", "regularisation", "start")
    if encoding is not None or sheet is not None:
        if not isinstance(data, str | os.PathLike) or isinstance(data, TableFile):
            raise ModelError("encoding and sheet are for data that are given as a plain path.")
        data = TableFile(data, encoding=encoding, sheet=sheet)
    boundary = _Boundary()
    budget = Budget(epochs, minutes, boundary.admitted(learning_rate))
    options: dict[str, Any] = {"method": method, "batch_size": batch_size, "budget": budget}
    if not isinstance(model, str) and (name := next(iter(mixed | texts), None)):
        raise ModelError(f"Only a formula takes {'a ' * (name in ('family', 'link'))}{name}.")
    if ml and isinstance(model, DeepLatent):
        raise ModelError("A DeepLatent model takes no ml: its weights are always a point estimate.")
    if deep and not isinstance(model, DeepLatent):
        raise ModelError(f"Only a DeepLatent model takes {next(iter(deep))}.")

    cluster, inputs = ALONE if cluster is None else cluster, files.paths_among(data, covariates)
    with contextlib.ExitStack() as stack:
        if isinstance(model, str):
            stack.enter_context(boundary)
        stack.enter_context(cluster.together())
        report = boundary.admitted(stack.enter_context(reporting(progress)))
        executor, options["seed"] = Executor(cluster=cluster, progress=report), seed
        inference = options | {"ml": bool(ml), "executor": executor}
        resources = Resources.of(memory, cluster, checkpoint, *inputs)
        if isinstance(model, DeepLatent):
            options["progress"] = report
            result = training.fit(model, data, training.DeepOptions(**deep), resources, **options)
        elif isinstance(model, str):
            result = _fit_formula(model, texts, data, mixed, resources, inference)
        else:
            resources.refuse()
            if isinstance(model, Hierarchy):
                return hierarchy.fit(model, data, **inference)
            if isinstance(model, NumPyroModel):
                return numpyro_model.fit(model, data, **inference)
            raise ModelError(
                "The model must be a formula, a Hierarchy, a DeepLatent or the result of "
                f"from_numpyro, not {type(model).__name__}."
            )
    result.input_files = inputs
    return result


@patient_collector()
@usual_arithmetic()
def fit_many(
    formula: str,
    data: Any,
    *,
    responses: Any,
    family: str | Family | None = None,
    link: str | None = None,
    dispersion: str | None = None,
    zero_inflation: str | None = None,
    weights: str | None = None,
    weight_type: str | None = None,
    priors: Mapping[str, Any] | None = None,
    ml: bool = False,
    reml: bool = False,
    seed: int = 0,
    progress: ProgressOption = None,
) -> pd.DataFrame:
    """Fit a formula with no left side, such as `"~ x + (1 | g)"`, to each of many responses.

    They are a list of the data's columns, or the columns of a table, an array or a sparse matrix.
    The options are those of `fit`.

    Returns:
        For each response and parameter, a summary's columns, the `verdict`, its `cause` and the
        number of `rows` used. A response that cannot be fitted has NaN, and the verdict `failed`.

    Raises:
        PlatewiseError: If the formula, the data or an option would suit no response.
    """
    _require_types(given := locals())
    texts = _chosen(given, "dispersion", "zero_inflation", "weights", "weight_type")
    options = fitting.Options(**_chosen(given, "family", "link", "priors"), reml=bool(reml))
    with _Boundary() as boundary, reporting(progress) as report:
        shared = Shared.of(formula, texts, data, options, ml=bool(ml), seed=seed)
        return many.fit(shared, responses, data, boundary.admitted(report))


def _chosen(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if options[name] is not None}


def _require_types(options: dict[str, Any]) -> None:
    """Refuse an option of the wrong type that would otherwise pass until the data are read."""
    flag, none = bool | np.bool, type(None)
    kinds: list[tuple[str, Any, str]] = [
        ("formula", str, "text such as '~ x + (1 | g)'"),
        ("prior_only ml reml", flag, "True or False"),
        ("link weight_type", str | none, "a name"),
        ("weights", str | none, "a column's name"),
        ("dispersion zero_inflation", str | none, "a formula such as '~ x'"),
        ("priors", Mapping | none, "a dictionary such as {'x': 'Normal(0, 1)'}"),
        ("seed", numbers.Integral, "a whole number"),
        ("batch_size", numbers.Integral | none, "a whole number"),
        ("held_out regularisation", numbers.Real | none, "a number of at least 0"),
        ("drop", Iterable | none, "a list of columns"),
        ("checkpoint", str | os.PathLike | none, "a file's path"),
    ]
    # A fit that is given none of these need not import their classes.
    if not isinstance(options["family"], str | none):
        kinds.append(("family", Family, "a name such as 'bernoulli', or a Family"))
    if not isinstance(options.get("method"), str | none):
        kinds.append(("method", AnyMethod, "a name, or a method such as LocalIW(16)"))
    if options.get("cluster") is not None:
        kinds.append(("cluster", Cluster, "what Cluster.join returned"))
    for names, kind, wanted in kinds:
        for name in names.split():
            if name in options and not isinstance(options[name], kind):
                raise ModelError(f"{name} must be {wanted}, not {options[name]!r:.80}.")


class _Boundary(contextlib.AbstractContextManager):
    """Turns another library's exception into ours, and lets those of the user's callbacks pass."""

    _users_error: Exception | None = None

    def admitted(self, callback: Any) -> Any:
        def call(*arguments: Any) -> Any:
            try:
                return callback(*arguments)
            except Exception as error:
                self._users_error = error
                raise

        return call if callable(callback) else callback

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        # A warning is raised only where the user has asked for that.
        is_meant = error is self._users_error or isinstance(error, PlatewiseError | Warning)
        if isinstance(error, Exception) and not is_meant:
            raise ModelError(
                f"The fit failed with {type(error).__name__}: {str(error).strip():.300}. Look for "
                "extreme values, and for terms that the data cannot tell apart."
            ) from error


def _fit_formula(
    text: str,
    texts: dict[str, str],
    data: Any,
    mixed: dict[str, Any],
    resources: Resources,
    how: dict[str, Any],
) -> MixedFit:
    parsed, options = parser.parse(text, **texts), fitting.Options(**mixed)
    words = " ".join(parsed.texts.values())
    table = batches.read(data, words)
    if not fitting.takes_pieces(parsed, options, how):
        resources.refuse()
        table = table if table.is_resident else batches.read(data, words, whole=True)
    return fitting.fit(parsed, table, options, resources, **how)


@patient_collector()
@usual_arithmetic()
def load(
    path: PathLike,
    *,
    model: Hierarchy | NumPyroModel | None = None,
    decoder: Any = None,
    family: Family | None = None,
) -> MixedFit | HierarchyFit | DeepFit:
    """Read a fit that `save` wrote. Nothing in the file is run as code.

    A file never holds your own code, so pass that again. It is run at a few points that the file
    keeps, and refused if it gives other values than it did. A `decoder` gets the file's weights.

    Raises:
        FileError: If the file is foreign, damaged, newer or over a limit.
        ModelError: If code is missing, or is not what was fitted.
    """
    with _opened(path) as contents:
        kind = contents.document["kind"]
        for name, code in {"model": model, "decoder": decoder, "family": family}.items():
            if code is not None and name != _CODE[kind]:
                raise ModelError(f"This kind of fit takes no {name}=, only {_CODE[kind]}=.")
        if kind == "deep":
            return DeepFit(deep_storage.read(contents, decoder))
        if kind == "mixed":
            return MixedFit(mixed_storage.read(contents, family))
        if kind == "hierarchy":
            return hierarchy.load(contents, model)
        return numpyro_model.load(contents, model)


def saved_summary(path: PathLike) -> Summary | DeepSummary:
    """Read the summary of any saved fit, which needs none of the user's code."""
    with _opened(path) as contents:
        if contents.document["kind"] == "deep":
            return deep_storage.summary_of(contents.document)
        return saved.summary_of(contents.document)


@contextlib.contextmanager
def _opened(path: PathLike) -> Iterator[Contents]:
    contents = container.read(path)
    if contents.document["kind"] == "checkpoint":
        raise FileError(f"{str(path)!r} is a checkpoint. Repeat its run to finish the fit.")
    with container.explaining(f"Cannot open {str(path)!r}"):
        yield contents
