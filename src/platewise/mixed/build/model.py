"""A mixed model, with its data in orthonormal coordinates, in the forms that the engines take."""

import dataclasses
import itertools

import numpy as np
lazy from jax.tree_util import Partial
lazy from jaxtyping import Float

from platewise.io.pieces import Pieces
from platewise.mixed.build import global_part, likelihood, priors
from platewise.mixed.build.basis import Basis
from platewise.mixed.build.extras import ExtraPredictor
from platewise.mixed.build.likelihood import ModelRows
from platewise.mixed.build.parameters import Parameterisation, pairs
from platewise.mixed.families import Family
from platewise.mixed.families.links import LINKS
from platewise.mixed.formula.design import spans
from platewise.model.latent_gaussian import Factor, Globals, LatentGaussian
from platewise.runtime.pytrees import map_arrays
lazy from platewise.mixed.build import traced
lazy from platewise.model.groups import Groups
lazy from platewise.model.hierarchy import Hierarchy
lazy from platewise.model.shards import Shards
lazy from platewise.runtime.spill import Spill


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixedModel:
    """Everything that an engine needs, and what turns its answer back into the user's terms.

    Attributes:
        rows: The data, in double precision.
        groups: Each factor's number of groups.
        names: Those of the vector's parameters.
        effects: Those of each factor's effects.
        terms: The priors, or nothing for a maximum.
        constant: The terms of the log-likelihood that the engines leave out.
        is_single: Whether float32's rounding, which grows with the counts, will be negligible.
        far_from_zero: The group slopes whose columns lie many sd from zero, unless the
            priors are for those columns centred.
        starts: Where to search from. Such a slope can give two modes: one where it hardly varies,
            and one where it does and the intercepts at zero are far apart. So can a prior
            that is far from the data.
    """

    family: Family
    rows: Pieces[ModelRows]
    num_rows: int
    groups: dict[str, int]
    parameters: Parameterisation
    names: list[str]
    effects: dict[str, list[str]]
    terms: list[priors.Term]
    fixed: Basis
    extras: list[ExtraPredictor]
    constant: float
    is_single: bool
    far_from_zero: list[str]
    starts: list[np.ndarray]

    @property
    def counts(self) -> list[int]:
        return list(self.groups.values())

    @property
    def widths(self) -> list[int]:
        """Each factor's number of effects."""
        return list(map(len, self.effects.values()))

    @property
    def has_one_sigma(self) -> bool:
        return self.family.is_gaussian and self.extras[0].is_one_number

    def log_prior(self) -> Partial | None:
        return traced.log_prior(self.parameters, self.terms)

    def hierarchy(self) -> Hierarchy:
        """Return a model of at most one grouping factor. With none, its one z has no effect."""
        return Hierarchy(
            global_start=self.starts[0],
            # Separate scalars keep the arithmetic on particles elementwise, which is far faster.
            local_start=(0.0,) * max(sum(self.parameters.blocks), 1),
            global_prior=self.log_prior(),
            derive=traced.for_groups(self.parameters),
            local_prior=likelihood.standard_normal,
            row_likelihood=likelihood.of_grouped_row(self.family),
        )

    def data(self, dtype: type) -> Groups | Shards:
        def groups(rows: ModelRows) -> Groups:
            cast = map_arrays(lambda x: np.asarray(x, dtype, order="C"), rows._replace(groups=[]))
            return Groups(cast, rows.units)

        if self.rows.is_whole:
            return groups(self.rows.first)
        cluster, keep = self.rows.cluster, None if self.rows.is_resident else Spill().keep
        counts = cluster.gather(sum(self.rows.map(lambda x: int(x.units.max()) + 1).each()))
        first = sum(counts[: cluster.process_id])
        return Shards(
            shards=self.rows.map(groups).each(), first=first, num_groups=sum(counts), keep=keep
        )

    def latent_gaussian(self) -> tuple[LatentGaussian, Globals]:
        """Return a model of any number of grouping factors. The rows must be in one piece."""
        rows = self.rows.first
        columns = np.ascontiguousarray(rows.z.T)
        factors = zip(rows.groups, spans(self.widths), strict=True)
        model = LatentGaussian(
            fixed=rows.x,
            offset=np.zeros(1) if rows.offset is None else rows.offset,
            factors=[Factor(level, columns[span]) for level, span in factors],
            rows=rows.observed,
            expansion=likelihood.expansion_of(self.family),
            row_likelihood=likelihood.of_row(self.family),
            is_gaussian=self.family.is_gaussian,
            allows_single=self.is_single,
        )
        return model, Globals(
            derive=global_part.derive(self.parameters, self.terms),
            traced=lambda: traced.global_density(self.parameters, self.terms),
            starts=self.starts,
            ml=self.parameters.ml,
        )

    @property
    def extra_links(self) -> list[str]:
        return [link for extra in self.extras for link in extra.links]

    @property
    def reported_names(self) -> list[str]:
        """An ordered response has thresholds, and no intercept."""
        if not (levels := self.family.levels):
            return self.names
        thresholds = [f"threshold({low}|{high})" for low, high in itertools.pairwise(levels)]
        return self.names[1 : len(self.names) - len(self.extras)] + thresholds

    def reported(self, vectors: np.ndarray) -> Float[np.ndarray, "vectors reported"]:
        """Stack coefficients, standard deviations, correlations and extras, in the user's units."""
        coefficients, loadings, linked = self.parameters.natural(vectors)
        rows, columns = pairs(self.parameters.blocks)
        sd = np.sqrt(np.sum(loadings**2, axis=-1) + 1e-300)
        unit = loadings / sd[..., None]
        correlations = np.sum(unit[:, rows] * unit[:, columns], axis=-1)
        extras = [LINKS[x].inverse(y) for x, y in zip(self.extra_links, linked.T, strict=True)]
        if self.family.levels:
            extras = list(itertools.accumulate(extras, initial=-coefficients[:, 0]))
            coefficients = coefficients[:, 1:]
        return np.column_stack([coefficients, sd, correlations, *extras])
