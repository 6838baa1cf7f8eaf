"""Fit a formula to a table."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from platewise.errors import FormulaError, ModelError, require_whole_number
from platewise.fitting import engine
from platewise.fitting.correction import NUM_DRAWS
from platewise.fitting.result import Result
from platewise.io.table import Table
from platewise.mixed import design, estimates, families, model, notes, priors, recovery, response
from platewise.mixed.families import Family, Response, outcomes
from platewise.mixed.families.contract import ROLES
from platewise.mixed.fitted import Fitted, Signature
from platewise.mixed.formula import Formula
from platewise.mixed.model import MixedModel
from platewise.mixed.parameters import Natural
from platewise.mixed.predictor import OF_RESPONSE, Linear, Predictor
from platewise.mixed.result import MixedFit
from platewise.report.summary import Summary, describe

_MOST_KEPT_ROWS = 500_000


class Options(NamedTuple):
    """The options of `platewise.fit` that only a formula takes, apart from those that it holds."""

    family: str | Family = "gaussian"
    link: str | None = None
    priors: Mapping[str, Any] | None = None
    reml: bool = False
    prior_only: bool = False


def fit(
    formula: Formula, table: Table, options: Options, *, ml: bool, seed: int, **how: Any
) -> MixedFit:
    """Check everything, fit, and put the answer in the user's terms."""
    require_whole_number("seed", seed, least=0)
    family, ml = _family(formula, options, ml or options.reml, how), ml or options.reml
    complete, dropped = design.training_rows(formula, table)
    outcome, remarks = response.read(formula, complete, family, of_response := {})
    response.require_variation(formula.response, outcome)
    if family.support == "ordered":
        family = outcomes.ordinal(family.link, tuple(of_response[formula.response.text]["levels"]))
    groupings, groups = design.learn_groupings(formula, complete)
    counts = {grouping.name: len(grouping) for grouping in groupings}
    state = design.learn_state(formula, complete) | {OF_RESPONSE: of_response}
    matrices = design.matrices(formula, complete, state)
    given = None if ml else {} if options.priors is None else options.priors
    mixed = model.build(matrices, outcome, family, list(counts), given)
    signature = Signature.of(outcome, matrices.mean.columns.values, mixed.fixed.kept, groups)
    remarks += notes.omissions(formula, len(table) - len(complete), dropped, mixed.names.left_out)
    remarks += table.source.notes
    remarks += notes.lookalike_levels(state)
    remarks += notes.one_sided_levels(formula, complete, state, outcome, family)
    if not ml:
        remarks += notes.influential_priors(counts, len(complete), mixed.far_from_zero, family)
    kept = table.detached() if len(table) <= _MOST_KEPT_ROWS else None
    table.release()
    del matrices

    result = None
    if options.prior_only:
        vectors = priors.draws(
            np.random.default_rng(seed), mixed.terms, mixed.parameters, NUM_DRAWS
        )
        found = {"measure": "log_evidence", "value": math.nan, "monte_carlo_error": math.nan}
        found |= {"inference": "prior", "diagnostics": {}, "problems": []}
    else:
        result = _run(mixed, outcome, groups, options.reml, seed, how)
        vectors, found = result.draws, result.outcome()
    with np.errstate(over="ignore", invalid="ignore"):
        natural = mixed.parameters.natural(vectors)
        draws = estimates.reported(mixed, natural)
    maximum = result if ml else None
    values = estimates.wald(mixed, maximum) if maximum else map(describe, draws.T)
    link = {} if options.link is None else {"link": family.link}
    summary = Summary(
        model={"formula": formula.texts["formula"], "family": family.name} | link | formula.texts,
        rows=len(complete),
        groups=counts,
        parameters=dict(zip(estimates.names(mixed), values, strict=True)),
        dropped=dropped,
        notes=remarks,
        priors={term.label: str(term.distribution) for term in mixed.terms},
        **found,
    )
    # The rows are no longer needed, and a large table's would double what the fit holds.
    mixed = mixed._replace(rows={}, parts=[part._replace(side=None) for part in mixed.parts])
    count, effects = recovery.plan(mixed, result, vectors, list(counts.values()), seed)
    names, linears = list(mixed.names.effects.values()), _linears(mixed, natural)
    rest = natural.loadings, np.linalg.inv(mixed.parameters.group_triangle), count
    predictor = Predictor(formula, family, state, groupings, names, linears, *rest)
    profile = maximum and functools.partial(estimates.profile, mixed, maximum)
    return MixedFit(Fitted(summary, draws, predictor, effects, signature, kept, profile))


def _family(formula: Formula, options: Options, ml: bool, how: dict[str, Any]) -> Family:
    """Look the family up, and refuse the options that do not go together."""
    family = families.named(
        options.family, options.link, inflated="zero_inflation" in formula.texts
    )
    for role in ROLES:
        if role in formula.texts and role not in [extra.role for extra in family.extras]:
            raise ModelError(f"The {family.name} family has no {role} to give a formula.")
    if family.support == "ordered" and () not in formula.mean.fixed:
        raise FormulaError("An ordinal model's thresholds are its intercept, so do not remove it.")
    if ml and (options.priors or options.prior_only):
        raise ModelError("A maximum has no priors. Leave out ml and reml to use them.")
    if options.reml and not (family.is_gaussian and formula.groupings):
        raise ModelError("reml needs a group term, and the gaussian or the lognormal family.")
    is_tuned = how["method"] is not None or how["batch_size"] is not None or how["budget"].is_given
    if is_tuned and (len(formula.groupings) > 1 or options.reml or options.prior_only):
        raise ModelError(
            "A method and its options need at most one grouping factor, and no reml or prior_only."
        )
    return family


def _run(
    mixed: MixedModel,
    outcome: Response,
    groups: list[np.ndarray],
    reml: bool,
    seed: int,
    how: dict[str, Any],
) -> Result:
    ml, single = mixed.parameters.ml, mixed.suits_single_precision(outcome, groups)
    if len(groups) > 1 or reml:
        from platewise.fitting.crossed import driver

        result = driver.fit(
            *mixed.crossed(groups, single=single),
            restricted=reml,
            seed=seed,
            progress=how["progress"],
        )
    else:
        how |= {
            "other_starts": mixed.starts[1:],
            "log_concave": mixed.family.log_concave or not groups,
        }
        run = functools.partial(engine.run, mixed.hierarchy(), ml=ml, seed=seed, **how)
        result = run(mixed.data(groups, np.float32 if single else np.float64))
        if single and not result.settled:
            result = run(mixed.data(groups, np.float64))
    result = result._replace(value=result.value + mixed.constant)
    if reml:
        # The flat prior is on the coefficients of the user's own columns.
        value = result.value + np.linalg.slogdet(mixed.parameters.to_coefficients)[1]
        result = result._replace(measure="restricted_log_likelihood", value=float(value))
    return estimates.examine_maximum(mixed, result) if ml else result


def _linears(mixed: MixedModel, natural: Natural) -> list[Linear]:
    linears = [Linear(mixed.fixed.kept, mixed.fixed.aliases, natural.coefficients)]
    ends = np.cumsum([len(part.names) for part in mixed.parts], dtype=int)
    for part, draws in zip(mixed.parts, np.split(natural.extras, ends, axis=1), strict=False):
        basis = part.basis
        linears.append(
            Linear(basis.kept, basis.aliases, draws) if basis else Linear.of_one_number(draws)
        )
    return linears
