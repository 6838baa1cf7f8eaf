"""A fitted mixed model."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from platewise.errors import require_whole_number
from platewise.io import archive
from platewise.io.files import PathLike
from platewise.io.table import Table
from platewise.mixed import families
from platewise.mixed.design import Grouping
from platewise.mixed.effects import NUM_DRAWS, Drawn, Effects, Expanded
from platewise.mixed.formula import parse
from platewise.mixed.prediction import GroupChoice, Predictor
from platewise.report import arviz
from platewise.report.fit import Fit
from platewise.report.summary import Parameter, Summary

if TYPE_CHECKING:
    import xarray

_FORMS = {"drawn": Drawn, "expanded": Expanded}
_PREDICTOR_ARRAYS = ("kept", "aliases", "coefficients", "loadings", "to_orthonormal")


class MixedFit(Fit):
    """What `platewise.fit` returns for a formula, and what `platewise.load` reads."""

    def __init__(
        self,
        summary: Summary,
        draws: np.ndarray,
        predictor: Predictor,
        effects: Callable[[], Effects],
    ) -> None:
        self._summary, self._draws, self._predictor = summary, draws, predictor
        # The effects cost more sweeps, so they wait until something needs them.
        self._effects = functools.cache(effects)

    def draws(self) -> pd.DataFrame:
        """Return equally weighted draws of the parameters, a column for each.

        They are of the posterior or, with `ml`, of the estimate's Gaussian approximation.
        """
        return pd.DataFrame(self._draws.copy(), columns=pd.Index(list(self._summary.parameters)))

    def group_effects(self) -> pd.DataFrame:
        """Return every group's deviations from the fixed effects, with their uncertainty.

        There is a row for each group and effect. The columns are the grouping columns,
        `effect`, `estimate`, `sd`, `lower` and `upper`.
        """
        grouping, names = self._predictor.grouping, self._predictor.effect_names
        labels = [np.repeat(each, len(names)) for each in grouping.labels()]
        values = self._predictor.group_effects(self._effects())
        frame = pd.DataFrame(dict(enumerate([*labels, names * len(grouping), *values.T])))
        own = ["effect", *Parameter._fields]
        frame.columns = [
            f"{name}_group" if name in own else name for name in grouping.columns
        ] + own
        return frame

    def predict(
        self,
        data: Any,
        *,
        groups: GroupChoice = "known",
        seed: int = 0,
        progress: Callable[[str, int, int], None] | None = None,
    ) -> pd.DataFrame:
        """Return the `mean` of each row's expected response, and its `lower` and `upper` limits.

        Args:
            data: A table or a path, as for `platewise.fit`. A row with a missing value gets
                missing predictions.
            groups: With `known`, a group that the fit saw has its own effects, and any other
                is averaged over the population. `new` treats every group as unseen, and `zero`
                sets the effects to zero. Neither of those needs the grouping column.
            seed: Seeds the draws of effects.
            progress: As for `platewise.fit`.
        """
        require_whole_number("seed", seed, least=0)
        table = Table.read(data, self._predictor.formula.text)
        values, unseen = self._predictor.predict(table, self._effects, groups, seed, progress)
        index = data.index if isinstance(data, pd.DataFrame) else None
        frame = pd.DataFrame(values, index, pd.Index(["mean", "lower", "upper"]))
        frame.attrs["rows_in_unseen_groups"] = unseen
        return frame

    def to_arviz(
        self,
        num_draws: int = 1000,
        *,
        coords: Mapping[str, Any] | None = None,
        dims: Mapping[str, Sequence[str]] | None = None,
        seed: int = 0,
    ) -> "xarray.DataTree":
        """Return joint draws of the parameters and the groups' effects, as one chain.

        The `posterior` group has a variable for each row of the summary, and `group_effects`,
        whose dimensions are the grouping factor and `effect`.

        Args:
            num_draws: How many, at most 2,048.
            coords: Other labels for some dimensions.
            dims: For some variables, a name for each axis of one draw.
            seed: Seeds the draws of effects.
        """
        require_whole_number("num_draws", num_draws, least=1, most=NUM_DRAWS)
        require_whole_number("seed", seed, least=0)
        predictor, effects, rng = self._predictor, self._effects(), np.random.default_rng(seed)
        size, [factor] = len(predictor.effect_names), self._summary.groups
        draws = np.empty((num_draws, len(predictor.grouping), size))
        for group in range(len(predictor.grouping)):
            # Given theta the groups are independent, so each needs noise of its own.
            sampler = effects.sampler(rng.standard_normal((NUM_DRAWS, size)))
            draws[:, group] = sampler(np.full(size, group), predictor.to_orthonormal).T[:num_draws]
        columns = zip(self._summary.parameters, self._draws[:num_draws].T, strict=True)
        variables = {name: arviz.Variable(column.copy(), {}) for name, column in columns}
        factor = "effect_group" if factor == "effect" else factor
        name = "group_effects" + "_" * ("group_effects" in variables)
        variables[name] = arviz.Variable(draws, {0: factor, 1: "effect"})
        levels = [":".join(each) for each in zip(*predictor.grouping.labels(), strict=True)]
        labels = {factor: levels, "effect": predictor.effect_names}
        return arviz.tree(self._summary, variables, labels, coords, dims)

    def save(self, path: PathLike) -> None:
        """Write the fit to one file, atomically. It holds no training rows."""
        predictor, effects = self._predictor, self._effects()
        [form] = (name for name, kind in _FORMS.items() if isinstance(effects, kind))
        document = {
            "kind": "mixed",
            "summary": self._summary.to_dict(),
            "state": predictor.state,
            "effect_names": predictor.effect_names,
            "effect_form": form,
            "grouping_numeric": predictor.grouping.numeric,
        }
        arrays = {name: getattr(predictor, name) for name in _PREDICTOR_ARRAYS}
        arrays |= {f"effects.{name}": array for name, array in vars(effects).items()}
        # Millions of labels would not fit in the header.
        labels = np.frombuffer(json.dumps(predictor.grouping.levels).encode(), np.uint8)
        arrays |= {"grouping.levels": labels, "grouping.codes": predictor.grouping.codes}
        archive.write(path, document, arrays | {"draws": self._draws})


def restored(document: dict[str, Any], arrays: dict[str, np.ndarray]) -> MixedFit:
    """Rebuild what `MixedFit.save` wrote. Its formula is checked like any other."""
    summary = Summary.from_dict(document["summary"])
    formula = parse(summary.model["formula"])
    levels = json.loads(arrays["grouping.levels"].tobytes())
    numeric, codes = document["grouping_numeric"], arrays["grouping.codes"]
    predictor = Predictor(
        formula=formula,
        family=families.named(summary.model["family"]),
        state=document["state"],
        grouping=Grouping(formula.grouping, levels, numeric, codes),
        effect_names=document["effect_names"],
        **{name: arrays[name] for name in _PREDICTOR_ARRAYS},
    )
    form = _FORMS[document["effect_form"]]
    effects = form(*(arrays[f"effects.{field.name}"] for field in dataclasses.fields(form)))
    return MixedFit(summary, arrays["draws"], predictor, lambda: effects)
