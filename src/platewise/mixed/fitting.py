"""Fit a formula to a table."""

import functools
from typing import Any

import numpy as np

from platewise.errors import DataError, listed
from platewise.fitting import engine, latents
from platewise.fitting.engine import Result
from platewise.io.table import Table
from platewise.mixed import design, effects, estimates, model, priors, response, variables
from platewise.mixed.expressions import State
from platewise.mixed.families import Family, Response
from platewise.mixed.formula import Formula
from platewise.mixed.parameters import Parameters
from platewise.mixed.prediction import Predictor
from platewise.mixed.result import MixedFit
from platewise.report.summary import Summary, describe

_MOST_DRAWN_EFFECTS = 2000
_FEW_GROUPS = 5


def fit(
    formula: Formula, table: Table, family: Family, *, ml: bool, seed: int, **options: Any
) -> MixedFit:
    """Check everything, fit, and put the answer in the user's terms."""
    total = len(table)
    table, dropped = design.training_rows(formula, table)
    outcome, notes = response.read(formula.response, table, family)
    grouping, group = design.learn_grouping(formula, table)
    state = design.learn_state(formula, table)
    matrices = design.matrices(formula, table, state)
    mixed = model.build(matrices, outcome, family, ml=ml)

    kept = mixed.fixed.kept
    fixed = [name for name, keep in zip(matrices.fixed.names, kept, strict=True) if keep]
    effect_names = [name for block in matrices.blocks for name in block.names]
    blocks, group_name = mixed.parameters.blocks, formula.group_name
    names = estimates.names(fixed, effect_names, blocks, group_name, has_sigma=family.has_sigma)
    if repeated := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
        raise DataError(f"Two parameters would be called {listed(repeated)}. Rename the column.")
    if dropped:
        counts = ", ".join(f"{count:,} in {name!r}" for name, count in dropped.items())
        notes.append(f"Dropped {total - len(table):,} rows with missing values: {counts}.")
    if not kept.all():
        left_out = listed((name for name in matrices.fixed.names if name not in fixed), most=50)
        notes.append(
            f"Left out as constant, empty or a combination of earlier columns: {left_out}."
        )
    if not family.has_sigma:
        notes += _one_sided_levels(
            formula, table, state, outcome, bounded=family.support != "count"
        )
    if len(grouping) < _FEW_GROUPS and not ml:
        notes.append(f"With only {len(grouping)} groups, their spread rests largely on its prior.")
    num_rows = len(table)
    table.release()
    del table, matrices

    run = functools.partial(engine.run, mixed.hierarchy, ml=ml, seed=seed, **options)
    result = run(mixed.data(group, np.float32 if mixed.single_precision else np.float64))
    if mixed.single_precision and not result.settled:
        result = run(mixed.data(group, np.float64))

    problems, draws = result.problems, result.draws
    if ml:
        values = estimates.wald(mixed.parameters, result)
        infinite = [] if family.has_sigma else estimates.separation(mixed, result, fixed)
        singular = estimates.boundary(mixed.parameters, result, effect_names)
        problems = infinite + singular + problems
        if singular:
            # A Gaussian says nothing true of a variance on its boundary.
            held = slice(len(fixed), len(names) - family.has_sigma)
            draws[:, held] = result.centre[held]
    with np.errstate(over="ignore", invalid="ignore"):
        natural = mixed.parameters.natural(draws)
        named = estimates.reported(natural, blocks)
    if not ml:
        values = [describe(column) for column in named.T]
    summary = Summary(
        model={"formula": formula.text, "family": family.name},
        rows=num_rows,
        groups={group_name: len(grouping)},
        parameters=dict(zip(names, values, strict=True)),
        **result._replace(value=result.value + mixed.constant, problems=problems).outcome(),
        dropped=dropped,
        notes=notes,
        priors={} if ml else priors.describe(mixed.prior, mixed.fixed, names),
    )
    predictor = Predictor(
        formula, family, state, grouping, kept, mixed.fixed.aliases, effect_names, *natural[:2], np.linalg.inv(mixed.parameters.group_triangle)
    )
    later = functools.partial(_effects, result, mixed.parameters, seed)
    return MixedFit(summary, named, predictor, later)


def _one_sided_levels(
    formula: Formula, table: Table, state: State, outcome: Response, *, bounded: bool
) -> list[str]:
    """Name the levels of fixed factors whose outcomes are all alike."""
    sides = {"zero": outcome.values}
    if bounded:
        sides["a success"] = (1 if outcome.trials is None else outcome.trials) - outcome.values
    notes = []
    for [variable] in (term for term in formula.fixed if len(term) == 1):
        if levels := state.get(variable.text, {}).get("levels"):
            codes = variables.codes(variable, table, state)
            for side, others in sides.items():
                if alike := [levels[j] for j in np.flatnonzero(np.bincount(codes, others) == 0)]:
                    notes.append(
                        f"Every outcome is {side} where {variable.text} is {listed(alike)}."
                    )
    return notes


def _effects(result: Result, parameters: Parameters, seed: int) -> effects.Effects:
    """Work out the groups' effects, as draws where they are few and theta is not Gaussian."""
    target, count, draws = result.target, result.particles.count, result.draws[: effects.NUM_DRAWS]
    few = len(target.groups) * sum(parameters.blocks) <= _MOST_DRAWN_EFFECTS
    if few and not parameters.ml and (target.is_cheap or result.tier != "gaussian"):
        z = latents.joint_draws(seed, target, draws, count)
        drawn = parameters.unit * parameters.inner_loadings(draws) @ z
        return effects.Drawn(drawn.transpose(2, 1, 0).astype(np.float32))

    step = 0.05 / np.maximum(np.abs(result.shape.root).max(axis=0), 1)
    points = result.centre + np.vstack([0 * step, (result.shape.root * step).T])
    loadings = parameters.unit * parameters.inner_loadings(points)
    modes = loadings @ latents.modes(target, points)
    slope = (modes[1:] - modes[0]).transpose(2, 1, 0) / step
    mean, root, skew = latents.moments(seed, target, result.centre, max(4 * count, 64))
    compact = (slope, loadings[0] @ root.transpose(2, 0, 1), np.moveaxis(skew, -1, 0))
    deviations = np.linalg.solve(result.shape.root, (draws - result.centre).T).T
    return effects.Expanded(
        (loadings[0] @ mean).T, *(each.astype(np.float32) for each in compact), deviations
    )
