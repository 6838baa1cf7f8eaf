"""A NumPyro model on all its data: the reference that the pieces are checked against."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from platewise.errors import ModelError, nearest
from platewise.interop.numpyro.arguments import Arguments
from platewise.interop.numpyro.graph import Graph, Values, type_of
from platewise.interop.numpyro.sites import Site, SiteRecorder, nuts_log_density
from platewise.runtime import compilation

SHIFTED = ("option", "shifted")
"""An input of the whole model: whether each free value is added to its prior's location."""
NUTS = ("check", "nuts")
"""An output of the whole model: its log density as NumPyro computes it."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Whole:
    """A traced model.

    Attributes:
        latents: The types of its inputs: `theta` outside the plate, and `z` inside.
        graph: From those and `SHIFTED` to the `values` of a `SiteRecorder`, and `NUTS`.
        sizes: The number of each `group` and, for a flat table, of each `row`.
    """

    function: Callable[..., Any]
    arguments: Arguments
    plate: str
    plates: dict[str, int]
    sites: dict[str, Site]
    latents: Values
    graph: Graph
    sizes: dict[str, int]

    @staticmethod
    def of(function: Callable[..., Any], arguments: Arguments, plate: str) -> Whole:
        """Trace the model, and refuse what no split could mend."""
        keywords = arguments.keywords({})
        run = SiteRecorder(lambda _, shape, __: jnp.zeros(shape), {})
        types = jax.eval_shape(lambda: run.through(function, keywords).values)
        if plate not in run.plates:
            hint = nearest(plate, run.plates) if run.plates else "Put the groups' latents in one."
            raise ModelError(f"The model has no plate called {plate!r}. {hint}")
        latents = {
            ("z" if plate in site.plates else "theta", name): types["free", name]
            for name, site in run.sites.items()
            if site.role == "latent"
        }
        for kind, where in (("z", "inside"), ("theta", "outside")):
            if not any(each == kind for each, _ in latents):
                raise ModelError(f"The model has no latent site {where} the plate {plate!r}.")
        if not any(site.role == "observed" for site in run.sites.values()):
            raise ModelError("The model observes nothing. Pass its observations in the data.")

        def traced(inputs: Values) -> Values:
            def choose(name: str, _: tuple[int, ...], location: Array) -> Array:
                free = inputs["z" if ("z", name) in inputs else "theta", name]
                return free + jnp.where(inputs[SHIFTED], location, 0)

            values = SiteRecorder(choose, {}).through(function, keywords).values
            free = {name: values["free", name] for _, name in latents}
            return values | {NUTS: nuts_log_density(function, keywords, free)}

        sizes = arguments.sizes(run.plates[plate])
        whole = Whole(
            function=function,
            arguments=arguments,
            plate=plate,
            plates=run.plates,
            sites=run.sites,
            latents=latents,
            graph=Graph.of(traced, latents | {SHIFTED: np.True_}, {}),
            sizes=sizes,
        )
        whole._check_dependence()
        return whole

    @property
    def roles(self) -> dict[str, str]:
        return {name: site.role for name, site in self.sites.items()}

    @property
    def observed(self) -> list[str]:
        return [name for name, site in self.sites.items() if site.role == "observed"]

    def shape(self, kind: str, site: str) -> tuple[int, ...]:
        return type_of(self.graph.outputs[kind, site]).shape

    def plates_without_latents(self) -> dict[str, int]:
        used = {name for _, site in self.latents for name in self.sites[site].plates}
        return {name: size for name, size in self.plates.items() if name not in used}

    def values(self, names: list[str], draws: Values, kind: str = "value") -> dict[str, np.ndarray]:
        """Return some sites' values or terms, for draws of the latents on a first axis."""
        graph, constants = self.graph.only((kind, name) for name in names).lifted()
        program = compilation.jit(_over_draws, optimise=False, static_argnums=0)
        found = program(graph, draws, constants)
        return {name: np.array(found[kind, name]) for name in names}

    def _check_dependence(self) -> None:
        for kind, name in self.graph.outputs:
            behind = self.graph.kinds_behind((kind, name)) if kind in ("term", "bounds") else set()
            if kind == "term" and ("theta", name) in self.latents and "z" in behind:
                raise ModelError(
                    f"The site {name!r} is outside the plate {self.plate!r} but depends on a "
                    "latent inside it. A global parameter cannot depend on the groups' own."
                )
            if kind == "bounds" and behind & {"theta", "z"}:
                raise ModelError(
                    f"The support of the observed site {name!r} depends on a latent, so the "
                    "density jumps. Put the bound that the data imply on that latent's prior, "
                    "and write the likelihood as a factor."
                )


def _over_draws(graph: Graph, draws: Values, constants: Values) -> Values:
    return jax.vmap(lambda draw: graph(draw | constants | {SHIFTED: np.False_}))(draws)
