"""Fit a formula to a table."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import FormulaError, ModelError, require_whole_number
from platewise.inference import driver, policy
from platewise.inference.job import Roles
from platewise.inference.result import NUM_DRAWS, Result
from platewise.io.archive import container
from platewise.io.archive.checkpoints import Checkpoint, fingerprint
from platewise.io.batches import sample_of
from platewise.io.pieces import Pieces
from platewise.io.resources import Resources
from platewise.io.tables.table import Table
from platewise.mixed import families, notes, recovery
from platewise.mixed.build import assembly, identification, pieces, priors
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.standard import Standard
from platewise.mixed.families import Family, outcomes
from platewise.mixed.families.contract import ROLES
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import design
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.groupings import Grouping
from platewise.mixed.formula.parser import Formula
from platewise.mixed.maximum import diagnostics, intervals, sampling_distribution
from platewise.mixed.maximum.sampling_distribution import SamplingDistribution
from platewise.mixed.predictor import OF_RESPONSE, Linear, Predictor
from platewise.mixed.result import MixedFit
from platewise.mixed.signature import Signature
from platewise.montecarlo.streams import stream
from platewise.report.summary import Summary, describe
from platewise.runtime.journal import Journal
from platewise.runtime.settings import one_blas_thread

_MAX_KEPT_ROWS = 500_000
# The closed form keeps draws of every effect, and on fewer rows it saves little.
_MAX_MERGED_EFFECTS, _MIN_MERGED_ROWS = 8192, 1000


class Options(NamedTuple):
    """The options of `platewise.fit` that only a formula takes, apart from those that it holds."""

    family: str | Family = "gaussian"
    link: str | None = None
    priors: Mapping[str, Any] | None = None
    reml: bool = False
    prior_only: bool = False


class Prepared(NamedTuple):
    """A model and its data, with what was learned of the table on the way."""

    formula: Formula
    model: MixedModel
    gaps: dict[str, int]
    state: State
    groupings: list[Grouping]
    signature: Signature
    notes: list[str]


def fit(
    formula: Formula,
    batches: Pieces[Table],
    options: Options,
    resources: Resources,
    *,
    ml: bool,
    seed: int,
    **how: Any,
) -> MixedFit:
    """Check everything, fit, and put the answer in the user's terms."""
    require_whole_number("seed", seed, least=0)
    formula, ml = formula.for_columns(batches.first.source.names), ml or options.reml
    family = checked_family(formula, options, ml, how)
    given = None if ml else {} if options.priors is None else options.priors
    cluster, file = resources.cluster, resources.checkpoint
    training = design.training_rows(formula, batches, digest=cluster.processes > 1 or bool(file))
    job = [formula.texts, family.name, family.link, ml, options.prior_only, seed, resources.memory]
    cluster.require_same(job := [*job, training.digest])
    kept, release = None, None
    if batches.is_resident:
        # The table's memory goes back, and the fit keeps a copy only of a small one.
        kept = batches.first.detached() if len(batches.first) <= _MAX_KEPT_ROWS else None
        release = batches.first.release
    with contextlib.nullcontext() if batches.is_resident else one_blas_thread():
        prepared = prepare(formula, family, given, training, resources, release)
    cluster.require_same(described := priors.described(prepared.model.terms))
    if file is not None:
        how["executor"] = how["executor"].keeping(_journal(file, [*job, described]))
    return MixedFit(_fitted(prepared, options, seed, how)._replace(table=kept))


def takes_pieces(formula: Formula, options: Options, how: dict[str, Any]) -> bool:
    """Tell whether the fit is by sweeps alone, and so never needs all the rows at once."""
    return not (_is_tuned(how) or len(formula.groupings) > 1 or options.reml)


def _is_tuned(how: dict[str, Any]) -> bool:
    return how["method"] is not None or how["batch_size"] is not None or how["budget"].is_given


def prepare(
    formula: Formula,
    family: Family,
    given_priors: Mapping[str, Any] | None,
    training: design.TrainingRows,
    resources: Resources,
    release: Callable[[], None] | None = None,
) -> Prepared:
    """Every process learns the same from the whole table, and then keeps some of the groups.

    `release` frees the table once it has been read, before the design is copied.
    """
    table, num_rows = sample_of(training.batches), training.num_rows
    remarks = family.read(formula, table, of_response := {})[1]
    if family.response_type.is_ordered:
        family = outcomes.ordinal(family.link, tuple(of_response[formula.response.text]["levels"]))
    state = design.learn_state(formula, table) | {OF_RESPONSE: of_response}
    count = pieces.count_for(formula, state, num_rows, resources.memory)
    count = 1 if training.batches.is_resident and resources.memory is None else count
    grouped = pieces.build(formula, family, state, training, count, resources.cluster)
    counts = {grouping.name: len(grouping) for grouping in grouped.groupings}
    of_table = [*table.source.notes, *notes.one_sided_levels(formula, table, state, family)]
    if release:
        release()
    mixed = assembly.build(Standard.of(grouped.pieces), family, counts, given_priors)
    remarks += notes.omissions(formula, training, mixed) + of_table
    if given_priors is not None:
        remarks += notes.influential_priors(mixed)
    return Prepared(
        formula=formula,
        model=mixed,
        gaps=training.gaps,
        state=state,
        groupings=grouped.groupings,
        signature=grouped.signature(mixed.fixed.kept),
        notes=remarks,
    )


def _journal(file: Checkpoint, job: list[Any]) -> Journal:
    """Return the sweeps that a checkpoint has for this fit, and keep new ones in it."""
    settings = {"job": job, "processes": file.cluster.processes}
    entries = []
    if (found := file.claim(fingerprint(settings, ()))) is not None:
        with container.explaining(f"Cannot carry on from {str(file.path)!r}"):
            entries = np.split(found.arrays["entries"], found.arrays["ends"][:-1])

    def keep(entries: list[np.ndarray]) -> None:
        ends = np.cumsum(list(map(len, entries)))
        if file.is_due:
            file.write(lambda: ({}, {"entries": np.concatenate(entries), "ends": ends}))

    return Journal(entries, keep, file.refusal("Its first sweep has another result."))


def checked_family(formula: Formula, options: Options, ml: bool, how: dict[str, Any]) -> Family:
    """Look the family up, and refuse the options that do not go together."""
    family = families.named(
        options.family, options.link, inflated="zero_inflation" in formula.texts
    )
    for role in ROLES:
        if role in formula.texts and role not in [extra.role for extra in family.extras]:
            raise ModelError(f"The {family.name} family has no {role} to give a formula.")
    if family.response_type.is_ordered and () not in formula.mean.fixed:
        raise FormulaError("An ordinal model's thresholds are its intercept, so do not remove it.")
    if ml and (options.priors or options.prior_only):
        raise ModelError("A maximum has no priors. Leave out ml and reml to use them.")
    if options.reml and not (family.is_gaussian and formula.groupings):
        raise ModelError("reml needs a group term, and the gaussian or the lognormal family.")
    if _is_tuned(how) and (len(formula.groupings) > 1 or options.reml or options.prior_only):
        raise ModelError(
            "A method and its options need at most one grouping factor, and no reml or prior_only."
        )
    return family


def _infer(
    mixed: MixedModel, reml: bool, seed: int, how: dict[str, Any]
) -> tuple[Result, SamplingDistribution | None]:
    """Return the engine's result with a mixed model's own checks and, for a maximum, its spread."""
    unidentified, sampling = identification.problems(mixed), None
    result = _run(mixed, reml, seed, how, is_identified=not unidentified)
    if mixed.parameters.ml:
        sampling = sampling_distribution.of(mixed, result)
        drawn = sampling_distribution.draws(stream(seed, "sampling"), mixed, sampling)
        drawn = drawn if recovery.takes_any_draws(result) else result.draws
        result = diagnostics.examined(mixed, result, sampling, drawn)
    return result._replace(problems=unidentified + result.problems), sampling


def _run(
    mixed: MixedModel, reml: bool, seed: int, how: dict[str, Any], *, is_identified: bool
) -> Result:
    ml, single, factors = mixed.parameters.ml, mixed.is_single, len(mixed.effects)
    roles = Roles(
        num_coefficients=len(mixed.fixed.mean),
        reported=mixed.reported,
        is_identified=is_identified,
    )

    def as_hierarchy(is_single: bool) -> tuple[Any, Any]:
        return mixed.hierarchy(), mixed.data(np.float32 if is_single else np.float64)

    def as_latent_gaussian(is_single: bool) -> tuple[Any, Any]:
        rows, fitted = mixed.latent_gaussian()
        return fitted, rows._replace(allows_single=is_single)

    build = as_latent_gaussian
    if factors <= 1 and not (reml or _suits_cross_products(mixed, how)):
        how = how | {"log_concave": mixed.family.log_concave or not factors}
        if _is_tuned(how) or _needs_compiling(mixed):
            build, how["other_starts"] = as_hierarchy, mixed.starts[1:]
        else:
            how["as_hierarchy"] = as_hierarchy
        how["in_double"] = driver.InDouble(lambda: build(False)) if single else None
    fitted, rows = build(single)
    result = driver.run(fitted, rows, ml=ml, restricted=reml, seed=seed, roles=roles, **how)
    result = result._replace(value=result.value + mixed.constant)
    if reml:
        # The flat prior is on the coefficients of the user's columns.
        value = result.value + np.linalg.slogdet(mixed.parameters.to_coefficients)[1]
        result = result._replace(measure="restricted_log_likelihood", value=float(value))
    return result


def _suits_cross_products(mixed: MixedModel, how: dict[str, Any]) -> bool:
    """Tell whether a few long groups are Gaussian, so that no sweep need read their rows."""
    is_free = mixed.rows.is_whole and how["executor"].journal is None and not _is_tuned(how)
    size = int(np.dot(mixed.counts, mixed.widths))
    is_long = 0 < size <= _MAX_MERGED_EFFECTS and mixed.num_rows >= max(_MIN_MERGED_ROWS, 5 * size)
    return is_free and is_long and mixed.has_one_sigma


def _needs_compiling(mixed: MixedModel) -> bool:
    """Tell whether a fit of one factor needs JAX, or has the work to repay its start."""
    if not mixed.rows.is_whole or mixed.family.expansion is None:
        return True
    if mixed.family.is_gaussian or not mixed.groups:
        return False
    return policy.repays_compiling(policy.SEARCH_SWEEPS * mixed.num_rows, is_single=mixed.is_single)


def _fitted(prepared: Prepared, options: Options, seed: int, how: dict[str, Any]) -> Fitted:
    mixed, result, sampling = prepared.model, None, None
    if options.prior_only:
        rng = np.random.default_rng(seed)
        vectors = priors.draws(rng, mixed.terms, mixed.parameters, NUM_DRAWS)
    else:
        result, sampling = _infer(mixed, options.reml, seed, how)
        vectors = result.draws
    # The rows are no longer needed, and a large table's would double what the fit holds.
    mixed = dataclasses.replace(mixed, rows=Pieces(lambda: iter(())))
    with np.errstate(over="ignore", invalid="ignore"):
        draws, profile = mixed.reported(vectors), None
    if result and sampling:
        values = intervals.wald(mixed, result.centre, sampling)
        profile = functools.partial(intervals.profile, mixed, result, values)
    else:
        values = list(map(describe, draws.T))
    texts, link = prepared.formula.texts, {"link": mixed.family.link} if options.link else {}
    of_prior = {"measure": "log_evidence", "value": math.nan, "monte_carlo_error": math.nan}
    of_prior |= {"inference": "prior", "diagnostics": {}, "problems": []}
    summary = Summary(
        model={"formula": texts["formula"], "family": mixed.family.name} | link | texts,
        rows=mixed.num_rows,
        groups=mixed.groups,
        parameters=dict(zip(mixed.reported_names, values, strict=True)),
        dropped=prepared.gaps,
        notes=prepared.notes,
        priors=priors.described(mixed.terms),
        intervals=sampling.method if sampling else "",
        **(result.outcome() if result else of_prior),
    )
    count, effects = recovery.plan(mixed, result, vectors, seed)
    return Fitted(
        summary=summary,
        draws=draws,
        predictor=_predictor(prepared, vectors, count),
        effects=effects,
        signature=prepared.signature,
        profile=profile,
        coefficients=sampling and intervals.coefficients(mixed, sampling),
    )


@np.errstate(over="ignore", invalid="ignore")
def _predictor(prepared: Prepared, vectors: np.ndarray, num_draws: int) -> Predictor:
    def linear(basis: Basis | None, draws: np.ndarray) -> Linear:
        if basis is None:
            return Linear.of_one_number(draws)
        return Linear(kept=basis.kept, aliases=basis.aliases, coefficients=draws)

    mixed = prepared.model
    coefficients, loadings, linked = mixed.parameters.natural(vectors)
    spans = design.spans(len(extra.names) for extra in mixed.extras)
    extras = [linear(x.basis, linked[:, span]) for x, span in zip(mixed.extras, spans, strict=True)]
    return Predictor(
        formula=prepared.formula,
        family=mixed.family,
        state=prepared.state,
        groupings=prepared.groupings,
        effect_names=list(mixed.effects.values()),
        linears=[linear(mixed.fixed, coefficients), *extras],
        loadings=loadings,
        to_orthonormal=np.linalg.inv(mixed.parameters.group_triangle),
        num_draws=num_draws,
    )
