"""A fitted deep model, and the questions that it answers."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
lazy from matplotlib.figure import Figure

from platewise.deep import examples, storage
from platewise.deep.model import DeepBatch
from platewise.deep.postfit import evaluation
from platewise.deep.postfit.evaluation import Annealer, Bracket, Evaluation
from platewise.deep.postfit.spectrum import Spectrum
from platewise.deep.scaling import Data
from platewise.deep.storage import TrainedModel
from platewise.deep.summary import DeepSummary
from platewise.errors import DataError, require_choice, require_whole_number
from platewise.io.archive.container import Contents, Destination
from platewise.montecarlo.ais import NUM_KEPT
from platewise.report.fit import Fit, Rebuild
from platewise.report.progress import ProgressOption
from platewise.runtime.settings import with_usual_arithmetic
lazy from platewise.deep.postfit import plots

_ROUNDS = 2
_PLOTS = "spectrum", "training", "sample", "embed", "reconstruct", "impute"


@with_usual_arithmetic
class DeepFit(Fit[DeepSummary]):
    """What `platewise.fit` returns for a `DeepLatent`.

    A method's `x` is any data that `fit` takes, seen before or not. Its `covariates` are needed if
    the fit had some, unless they are columns of `x`. Its `seed` seeds every draw, and its
    `progress` is as in `fit`. Each example's posterior comes from annealing and HMC,
    whichever method trained the decoder.
    """

    def __init__(self, fitted: TrainedModel) -> None:
        self.fitted, self._summary = fitted, fitted.summary
        theta = jax.device_put(fitted.decoder.theta)
        self._decoder = dataclasses.replace(fitted.decoder, theta=theta)

    @property
    def columns(self) -> list[str] | None:
        """The names of the modelled columns, in the order of every result, or None for arrays."""
        return copy.copy(self.fitted.scaling.form.names)

    def spectrum(self) -> Spectrum:
        """Return how much the decoder uses each latent direction."""
        return copy.deepcopy(self.fitted.spectrum)

    @jax.enable_x64(False)
    def evaluate(
        self,
        x: Any,
        *,
        covariates: Any = None,
        chains: int | None = None,
        temperatures: int | None = None,
        seed: int = 0,
        progress: ProgressOption = None,
    ) -> Evaluation:
        """Estimate each example's log p(x) by annealed importance sampling, with its error."""
        annealer, data = self._annealer(chains, temperatures, progress), self._data(x, covariates)
        found = annealer.evaluate(_generator(seed), data)
        return found._replace(values=found.values - self.fitted.scaling.log_volume(data))

    def log_likelihood(self, x: Any, **options: Any) -> np.ndarray:
        """Return the `values` of `evaluate`: each example's log p(x) in its observed cells."""
        return self.evaluate(x, **options).values

    @jax.enable_x64(False)
    def bracket(
        self,
        num_examples: int = 128,
        *,
        covariates: Any = None,
        chains: int | None = None,
        temperatures: int | None = None,
        seed: int = 0,
        progress: ProgressOption = None,
    ) -> Bracket:
        """Measure how far below the truth `evaluate` may be, on examples drawn from the model."""
        annealer, rng = self._annealer(chains, temperatures, progress), _generator(seed)
        z, means = self._simulate(rng, num_examples, covariates)
        data = means._replace(x=self._decoder.draw(rng, means.x, exact_constants=False))
        forward, reverse = annealer.both_ways(rng, data, z) - self.fitted.scaling.log_volume(data)
        gap, error = float(np.mean(reverse - forward)), evaluation.standard_error(reverse - forward)
        return Bracket(
            forward=float(forward.mean()), reverse=float(reverse.mean()), gap=gap, error=error
        )

    @jax.enable_x64(False)
    def embed(
        self, x: Any, *, covariates: Any = None, seed: int = 0, progress: ProgressOption = None
    ) -> np.ndarray:
        """Return each example's posterior mean of z, along the spectrum's axes in their order."""
        data = self._data(x, covariates)
        means = [z.mean(axis=(0, 2)) for *_, z in self._draws(_generator(seed), data, progress)]
        return (self.fitted.spectrum.axes @ np.hstack(means)[:, : len(data.x)]).T

    @jax.enable_x64(False)
    def reconstruct(
        self,
        x: Any,
        components: int | Sequence[int] | None = None,
        *,
        covariates: Any = None,
        seed: int = 0,
        progress: ProgressOption = None,
    ) -> np.ndarray:
        """Average E[x | z] over the posterior of z's first components, and the prior of the rest.

        By default all are kept. Several numbers give a stack of reconstructions.
        """
        size, rng, axes = self._decoder.latent, _generator(seed), self.fitted.spectrum.axes
        several = isinstance(components, Sequence | np.ndarray) and len(components) > 0
        counts: Any = components if several else [size if components is None else components]
        for count in counts:
            require_whole_number("components", count, least=0, most=size)
        data = self._data(x, covariates)
        means = np.empty((len(counts), *data.x.shape), np.float32)
        for rows, batch, z in self._draws(rng, data, progress):
            half = rng.standard_normal((len(z) // 2, *z.shape[1:]), np.float32)
            prior = np.concatenate([half, -half])
            change = (z - prior).reshape(len(z), size, -1)
            for index, count in enumerate(counts):
                mixed = prior + (axes[:count].T @ axes[:count] @ change).reshape(z.shape)
                means[index, rows] = self._decoder.mean(batch, mixed)[batch.filled]
        return self.fitted.scaling.on_scale(means if several else means[0, ...])

    @jax.enable_x64(False)
    def impute(
        self,
        x: Any,
        draws: int | None = None,
        *,
        covariates: Any = None,
        seed: int = 0,
        progress: ProgressOption = None,
    ) -> np.ndarray:
        """Fill the NaN cells with their posterior means, or return a stack of `draws` fillings.

        Observed cells come back as they were given, or as 0 and 1 if the model binarises.
        """
        if draws is not None:
            require_whole_number("draws", draws, least=1)
        cells, data = self.fitted.prepared(x, covariates)
        rng, decoder = _generator(seed), self._decoder
        gaps = np.flatnonzero(np.isnan(data.x).any(axis=1))
        fills = np.empty((draws or 1, len(gaps), decoder.cells), np.float32)
        for rows, batch, z in self._draws(rng, data.take(gaps), progress, draws or 0):
            if draws is None:
                fills[0, rows] = decoder.mean(batch, z)[batch.filled]
                continue
            # Neighbours in this order are in different chains, or as far apart as they can be.
            chains = z.shape[2]
            times = np.linspace(len(z) - 1, 0, -(-draws // chains)).astype(int)
            orders = rng.permuted(np.indices(z.shape[2:])[0], axis=0)
            z = np.take_along_axis(z, orders[None, None], axis=2)
            for index in range(draws):
                point = z[times[index // chains], :, index % chains][None, :, None]
                fills[index, rows] = decoder.draw(rng, decoder.mean(batch, point)[batch.filled])
        scaling = self.fitted.scaling
        given = data.x if scaling.grey_range else cells.values
        filled = np.repeat(given[None].astype(np.result_type(given, np.float32)), len(fills), 0)
        restored = scaling.on_scale(fills).reshape(fills.shape)
        filled[:, gaps] = np.where(np.isnan(given[gaps])[None], restored, given[gaps][None])
        filled = filled.reshape(len(fills), -1, *scaling.form.shape)
        return filled[0] if draws is None else filled

    @jax.enable_x64(False)
    def sample(
        self, num_examples: int, *, means: bool = False, covariates: Any = None, seed: int = 0
    ) -> np.ndarray:
        """Draw new examples or, with `means`, E[x | z] at new draws of z."""
        rng = _generator(seed)
        expected = self._simulate(rng, num_examples, covariates)[1].x
        return self.fitted.scaling.on_scale(
            expected if means else self._decoder.draw(rng, expected)
        )

    def plot(self, kind: str = "spectrum", x: Any = None, **options: Any) -> Figure:
        """Draw `spectrum`, `training` or `sample`, or `embed`, `reconstruct` or `impute` of x.

        The options are those of the method with that name.
        """
        require_choice("plot", kind, _PLOTS)
        form = self.fitted.scaling.form
        if kind == "spectrum":
            return plots.spectra({"": self.fitted.spectrum})
        if kind == "training":
            return plots.training(self.fitted.summary.held_out)
        if kind == "sample":
            return plots.sample(form, self.sample(options.pop("num_examples", 64), **options))
        if x is None:
            raise DataError(f"The {kind} plot needs some examples.")
        if kind == "embed":
            return plots.embedding(self.embed(x, **options))
        return plots.side_by_side(form, self._panels(kind, x, options))

    def _panels(self, kind: str, x: Any, options: dict[str, Any]) -> plots.Panels:
        """Return a few examples, and then their imputations or reconstructions."""
        scaling = self.fitted.scaling
        cells, covariates = scaling.matched(x, options.get("covariates"))
        # Examples with gaps come first where they are the point.
        complete = ~np.isnan(cells.values).any(axis=1) & (kind == "impute")
        shown = np.argsort(complete, kind="stable")[: plots.num_shown(scaling.form)]
        x = cells.values[shown]
        options["covariates"] = covariates.values[shown] if covariates.shape[0] else None
        panels = [("data", scaling.restore(self._data(x, options["covariates"]).x))]
        if kind == "impute":
            draws = options.pop("draws", None) or 3
            panels.append(("mean", self.impute(x, **options)))
            return panels + [("draw", each) for each in self.impute(x, draws, **options)]
        if (counts := options.pop("components", None)) is None:
            counts = np.unique(np.geomspace(1, self._decoder.latent, 7).round().astype(int))
        counts = np.atleast_1d(counts).tolist()
        stack = self.reconstruct(x, counts, **options)
        return panels + [(f"K = {k}", each) for k, each in zip(counts, stack, strict=True)]

    def _write(self, path: Destination) -> None:
        storage.write(path, self.fitted)

    def _rebuild(self) -> Rebuild:
        return functools.partial(_rebuilt, module=self.fitted.spec.decoder)

    def _data(self, x: Any, covariates: Any) -> Data:
        return self.fitted.prepared(x, covariates)[1]

    def _annealer(
        self, chains: int | None, temperatures: int | None, progress: ProgressOption
    ) -> Annealer:
        chains = (4 if self._decoder.is_large else 16) if chains is None else chains
        require_whole_number("chains", chains, least=2, most=1024)
        if temperatures is not None:
            require_whole_number("temperatures", temperatures, least=1, most=10**6)
        return Annealer(
            decoder=self._decoder,
            typical=self.fitted.typical_curvature,
            chains=chains,
            temperatures=temperatures,
            progress=progress,
        )

    def _draws(
        self, rng: np.random.Generator, data: Data, progress: ProgressOption, min_draws: int = 0
    ) -> Iterator[tuple[slice, DeepBatch, np.ndarray]]:
        """Yield rows, their batch, and posterior draws as (draw, coordinate, chain, slot)."""
        annealer = self._annealer(self._decoder.drawing_chains, None, progress)
        rounds = max(_ROUNDS, -(-2 * min_draws // (NUM_KEPT * annealer.chains)))
        for rows, posterior in annealer.posteriors(rng, data):
            yield rows, posterior.batch, posterior.draws(rounds)

    def _simulate(
        self, rng: np.random.Generator, count: int, covariates: Any
    ) -> tuple[np.ndarray, Data]:
        """Return draws of z, and E[x | z] with the covariates."""
        require_whole_number("The number of examples", count, least=1)
        scaling = self.fitted.scaling
        given = scaling.covariates(
            examples.matched_covariates(covariates, scaling.covariate_form, count)
        )
        z = rng.standard_normal((count, self._decoder.latent), np.float32)
        return z, Data(self._decoder.means_at(z, given), given)


def _rebuilt(contents: Contents, module: Any) -> DeepFit:
    return DeepFit(storage.read(contents, module))


def _generator(seed: int) -> np.random.Generator:
    require_whole_number("seed", seed, least=0)
    return np.random.default_rng(seed)
