"""Fit a formula to a table."""

import contextlib
import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import FormulaError, ModelError, require_whole_number
from platewise.inference import driver as engine
from platewise.inference.posterior.sampling import NUM_DRAWS, Roles
from platewise.inference.result import Result
from platewise.io.batches import sample_of
from platewise.io.pieces import Pieces
from platewise.io.resources import Resources
from platewise.io.tables.table import Table
from platewise.mixed import checkpoint, estimates, families, notes, recovery
from platewise.mixed.build import blocks, identification, model, priors
from platewise.mixed.build.model import MixedModel
from platewise.mixed.build.parameters import Natural
from platewise.mixed.families import Family, outcomes
from platewise.mixed.families.contract import ROLES
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import design
from platewise.mixed.formula.expressions import State
from platewise.mixed.formula.groupings import Grouping
from platewise.mixed.formula.parser import Formula
from platewise.mixed.maximum import sampling_distribution
from platewise.mixed.predictor import OF_RESPONSE, Linear, Predictor
from platewise.mixed.result import MixedFit
from platewise.mixed.signature import Signature
from platewise.montecarlo.streams import stream
from platewise.report.summary import Summary, describe
from platewise.runtime.settings import one_blas_thread
lazy from platewise.inference import crossed_fit

_MAX_KEPT_ROWS = 500_000


class Options(NamedTuple):
    """The options of `platewise.fit` that only a formula takes, apart from those that it holds."""

    family: str | Family = "gaussian"
    link: str | None = None
    priors: Mapping[str, Any] | None = None
    reml: bool = False
    prior_only: bool = False


class _Prepared(NamedTuple):
    """A model and its data, with what was learned of the table on the way."""

    model: MixedModel
    state: State
    groupings: list[Grouping]
    signature: Signature
    remarks: list[str]

    @property
    def counts(self) -> dict[str, int]:
        return {grouping.name: len(grouping) for grouping in self.groupings}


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
    formula = formula.for_columns(batches.first.source.names)
    family, ml = _family(formula, options, ml or options.reml, how), ml or options.reml
    given = None if ml else {} if options.priors is None else options.priors
    cluster, file = resources.cluster, resources.checkpoint
    training = design.training_rows(formula, batches, digest=cluster.processes > 1 or bool(file))
    job = [formula.texts, family.name, family.link, ml, options.prior_only, seed, resources.memory]
    cluster.require_same(job := [*job, training.digest])
    with contextlib.nullcontext() if batches.is_resident else one_blas_thread():
        prepared = _prepare(formula, family, given, training, resources)
    (mixed, state, groupings, signature, remarks), counts = prepared, prepared.counts
    family, kept = mixed.family, None
    described = {term.label: str(term.distribution) for term in mixed.terms}
    cluster.require_same(described)
    if batches.is_resident:
        kept = batches.first.detached() if len(batches.first) <= _MAX_KEPT_ROWS else None
        batches.first.release()
    if file is not None:
        how["journal"] = checkpoint.journal(file, [*job, described])

    result, spread = None, None
    if options.prior_only:
        vectors = priors.draws(
            np.random.default_rng(seed), mixed.terms, mixed.parameters, NUM_DRAWS
        )
        found = {"measure": "log_evidence", "value": math.nan, "monte_carlo_error": math.nan}
        found |= {"inference": "prior", "diagnostics": {}, "problems": []}
    else:
        unidentified = identification.problems(mixed)
        result = _run(mixed, options.reml, seed, how, is_identified=not unidentified)
        if ml:
            spread = sampling_distribution.of(
                mixed, result, list(counts.values()), training.num_rows
            )
            drawn = sampling_distribution.draws(stream(seed, "sampling"), mixed, spread)
            drawn = drawn if recovery.takes_any_draws(result) else result.draws
            result = estimates.examine_maximum(mixed, result, spread, drawn)
        result = result._replace(problems=unidentified + result.problems)
        vectors, found = result.draws, result.outcome()
    with np.errstate(over="ignore", invalid="ignore"):
        natural = mixed.parameters.natural(vectors)
        draws = estimates.reported(mixed, natural)
    values = map(describe, draws.T)
    if result and spread:
        values = estimates.intervals(mixed, result.centre, spread)
    link = {} if options.link is None else {"link": family.link}
    summary = Summary(
        model={"formula": formula.texts["formula"], "family": family.name} | link | formula.texts,
        rows=training.num_rows,
        groups=counts,
        parameters=dict(zip(estimates.names(mixed), values, strict=True)),
        dropped=training.gaps,
        notes=remarks,
        priors=described,
        intervals=spread.method if spread else "",
        **found,
    )
    # The rows are no longer needed, and a large table's would double what the fit holds.
    mixed = mixed._replace(rows=Pieces(lambda: iter(())))
    count, effects = recovery.plan(mixed, result, vectors, list(counts.values()), seed)
    names, linears = list(mixed.names.effects.values()), _linears(mixed, natural)
    rest = natural.loadings, np.linalg.inv(mixed.parameters.group_triangle), count
    predictor = Predictor(formula, family, state, groupings, names, linears, *rest)
    fitted = Fitted(summary, draws, predictor, effects, signature, kept)
    if result and spread:
        profile = functools.partial(estimates.profile, mixed, result, summary.parameters)
        coefficients = estimates.coefficients(mixed, spread)
        fitted = fitted._replace(profile=profile, coefficients=coefficients)
    return MixedFit(fitted)


def takes_pieces(formula: Formula, options: Options, how: dict[str, Any]) -> bool:
    """Tell whether the fit is by sweeps alone, and so never needs all the rows at once."""
    return not (_is_tuned(how) or len(formula.groupings) > 1 or options.reml)


def _is_tuned(how: dict[str, Any]) -> bool:
    return how["method"] is not None or how["batch_size"] is not None or how["budget"].is_given


def _prepare(
    formula: Formula,
    family: Family,
    given_priors: Mapping[str, Any] | None,
    training: design.Training,
    resources: Resources,
) -> _Prepared:
    """Every process learns the same from the whole table, and then keeps its own groups."""
    table, num_rows = sample_of(training.batches), training.num_rows
    remarks = family.read(formula, table, of_response := {})[1]
    if family.response_type.is_ordered:
        family = outcomes.ordinal(family.link, tuple(of_response[formula.response.text]["levels"]))
    state = design.learn_state(formula, table) | {OF_RESPONSE: of_response}
    count = blocks.count_for(formula, state, num_rows, resources.memory)
    count = 1 if training.batches.is_resident and resources.memory is None else count
    grouped = blocks.build(formula, family, state, training, count, resources.cluster)
    counts = {grouping.name: len(grouping) for grouping in grouped.groupings}
    mixed = model.build(grouped.blocks, family, list(counts), given_priors)
    remarks += notes.omissions(formula, len(training.left_out), training.gaps, mixed.names.left_out)
    remarks += table.source.notes
    remarks += notes.one_sided_levels(formula, table, state, family)
    if given_priors is not None:
        remarks += notes.influential_priors(counts, mixed.far_from_zero)
    return _Prepared(mixed, state, grouped.groupings, grouped.signature(mixed.fixed.kept), remarks)


def _family(formula: Formula, options: Options, ml: bool, how: dict[str, Any]) -> Family:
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


def _run(
    mixed: MixedModel, reml: bool, seed: int, how: dict[str, Any], *, is_identified: bool
) -> Result:
    ml, single, factors = mixed.parameters.ml, mixed.is_single, len(mixed.names.effects)
    roles = Roles(
        num_coefficients=len(mixed.fixed.mean),
        reported=lambda x: estimates.reported(mixed, mixed.parameters.natural(x)),
        is_identified=is_identified,
    )
    if factors > 1 or reml:
        result = crossed_fit.fit(
            *mixed.crossed(),
            roles,
            restricted=reml,
            seed=seed,
            progress=how["progress"],
        )
    else:
        how |= {
            "roles": roles,
            "other_starts": mixed.starts[1:],
            "log_concave": mixed.family.log_concave or not factors,
        }
        run = functools.partial(engine.run, mixed.hierarchy(), ml=ml, seed=seed, **how)
        result = run(mixed.data(np.float32 if single else np.float64))
        if single and not result.settled:
            result = run(mixed.data(np.float64))
    result = result._replace(value=result.value + mixed.constant)
    if reml:
        # The flat prior is on the coefficients of the user's own columns.
        value = result.value + np.linalg.slogdet(mixed.parameters.to_coefficients)[1]
        result = result._replace(measure="restricted_log_likelihood", value=float(value))
    return result


def _linears(mixed: MixedModel, natural: Natural) -> list[Linear]:
    linears = [Linear(mixed.fixed.kept, mixed.fixed.aliases, natural.coefficients)]
    ends = np.cumsum([len(part.names) for part in mixed.parts], dtype=int)
    for part, draws in zip(mixed.parts, np.split(natural.extras, ends, axis=1), strict=False):
        basis = part.basis
        linears.append(
            Linear(basis.kept, basis.aliases, draws) if basis else Linear.of_one_number(draws)
        )
    return linears
