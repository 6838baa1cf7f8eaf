"""Split a NumPyro model into the terms of theta, of one group and of one row.

The model is run on one group and one row. A second run, on a few of each, shows which axes of
each site are the groups and which the rows, even where other sizes equal theirs.
"""

import dataclasses

import jax
import jax.numpy as jnp

from platewise.errors import ModelError, listed
from platewise.interop.numpyro.arguments import Axis, Cut
from platewise.interop.numpyro.graph import Graph, Name, Values
from platewise.interop.numpyro.sites import SiteRecorder
from platewise.interop.numpyro.whole import Whole
from platewise.model import rewrites


@dataclasses.dataclass(frozen=True, kw_only=True)
class Factorisation:
    """A model written as p(theta) prod_i p(z_i | theta) prod_j p(y_ij | z_i, theta).

    Attributes:
        graph: Each site's `term`, from `theta` and from one group's `z`, its `group` data and
            one `row`. None of those has an axis for the group or the row.
        levels: Whether each site has one term for `theta`, for each `group` or for each `row`.
        axes: For the whole model's arrays, the axes that run over groups or rows.
    """

    whole: Whole
    cut: Cut
    graph: Graph
    levels: dict[str, str]
    axes: dict[Name, list[Axis]]

    @staticmethod
    def of(whole: Whole, cut: Cut) -> Factorisation:
        """Split by one cut, and refuse it if the shapes show that it is wrong."""
        axes = _find_axes(whole, cut)
        graph = one_row(whole, cut, axes)
        levels = {}
        for _, name in graph.outputs:
            kinds = {axis.kind for axis in axes["term", name]} or graph.kinds_behind(("term", name))
            levels[name] = (
                "row" if "row" in kinds else "group" if kinds & {"group", "z"} else "theta"
            )
        return Factorisation(whole=whole, cut=cut, graph=graph, levels=levels, axes=axes)

    def position(self, site: str) -> int:
        """Return the axis of a local site that runs over the groups."""
        return self.axes["free", site][0].position


def one_row(whole: Whole, cut: Cut, axes: dict[Name, list[Axis]]) -> Graph:
    """Trace the model on one group and one row, in JAX's current precision."""
    ones = dict.fromkeys(whole.sizes, 1)
    types = whole.arguments.shrunk(cut, ones)[0] | whole.latents
    positions = {(kind, name): at for name, (kind, at) in cut.arrays.items()}
    positions |= {key: axes["free", key[1]][0].position for key in types if key[0] == "z"}
    inputs = {
        key: jax.ShapeDtypeStruct(
            tuple(size for at, size in enumerate(each.shape) if at != positions.get(key)),
            jax.dtypes.canonicalize_dtype(each.dtype),
        )
        for key, each in types.items()
    }

    def terms(values: Values) -> Values:
        values = values | {key: jnp.expand_dims(values[key], at) for key, at in positions.items()}
        found = _run(whole, cut, ones, values)
        return {key: jnp.sum(value) for key, value in found.items() if key[0] == "term"}

    graph = Graph.of(terms, inputs, rewrites.for_one_row())
    return graph.only(graph.outputs)


def _run(whole: Whole, cut: Cut, sizes: dict[str, int], values: Values) -> Values:
    """Run at other sizes. The latents that are not among `values` are zero."""
    latents = {name: x for (kind, name), x in values.items() if kind in ("theta", "z")}
    data = {name: x for (kind, name), x in values.items() if kind in ("group", "row")}
    keywords = whole.arguments.keywords(data | whole.arguments.shrunk(cut, sizes)[1])
    run = SiteRecorder(
        lambda name, shape, _: latents[name] if name in latents else jnp.zeros(shape),
        {name: sizes[kind] for name, kind in cut.plates.items()},
    )
    try:
        run.through(whole.function, keywords, whole.sites)
    except ModelError as error:
        raise ModelError(
            f"{error} It was run on {sizes['group']} of its groups. {_advice(whole, error)}"
        ) from error.__cause__
    if changed := run.sites.keys() ^ whole.sites.keys():
        raise ModelError(
            f"Whether the model has the site {listed(sorted(changed))} depends on the size of "
            f"the data. Write one site for all groups, inside the plate {whole.plate!r}."
        )
    return run.values


def _advice(whole: Whole, error: ModelError) -> str:
    arguments = whole.arguments
    if isinstance(error.__cause__, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return (
            "Data of groups and rows are traced, so the model must use jax.numpy on them, and "
            "cannot branch on them or count their levels. Do that before the fit."
        )
    if arguments.index is None:
        hint = "If it indexes a table by group, give from_numpyro the index and the rows."
    else:
        long = [name for name, x in arguments.arrays.items() if len(x) == whole.sizes["row"]]
        unnamed = [name for name in long if name not in arguments.rows]
        hint = f"Should rows also name {listed(unnamed)}?" if unnamed else ""
    return (
        "Every array with an entry for each group or row must be an argument of the model, not "
        f"closed over, and no site may combine groups. {hint}"
    ).strip()


def _find_axes(whole: Whole, cut: Cut) -> dict[Name, list[Axis]]:
    unused = (size for size in (2, 3, 5, 7) if size not in whole.sizes.values())
    few = dict(zip(whole.sizes, unused, strict=False))
    kinds = {(whole.sizes[kind], few[kind]): kind for kind in few}
    types = whole.arguments.shrunk(cut, few)[0]
    axes = {}
    for key, small in jax.eval_shape(lambda x: _run(whole, cut, few, x), types).items():
        pairs = list(zip(whole.shape(*key), small.shape, strict=False))
        axes[key] = [Axis(kinds[pair], at) for at, pair in enumerate(pairs) if pair in kinds]
        changed = sum(before != after for before, after in pairs)
        if key[0] == "term" and (changed > 1 or changed != len(axes[key])):
            raise ModelError(
                f"The site {key[1]!r} couples the groups: its log density has shape "
                f"{whole.shape(*key)}, which is not one term for each group or each row."
            )
    for kind, name in whole.latents:
        found = [axis.kind for axis in axes["free", name]]
        if "row" in found:
            raise ModelError(
                f"The site {name!r} is a latent for each row. If it is data, pass its "
                f"observations. Latents must be global, or inside the plate {whole.plate!r}."
            )
        if found != ["group"] * (kind == "z"):
            raise ModelError(
                f"The site {name!r} has an entry for each group that does not come from the "
                f"plate {whole.plate!r}. Put it inside that plate, once."
            )
    return axes
