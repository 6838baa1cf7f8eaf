"""All that a deep fit holds, and its place in a file."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from platewise.deep import examples, model
from platewise.deep.decoder import Decoder
from platewise.deep.examples import Cells, Form
from platewise.deep.model import Marginals
from platewise.deep.networks import Module
from platewise.deep.postfit.spectrum import Spectrum
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent
from platewise.deep.summary import DeepSummary
from platewise.deep.train.held_out import Split
from platewise.errors import ModelError
from platewise.io.archive import container, probes
from platewise.io.archive.container import Arrays, Contents
from platewise.io.archive.schema import Shapes, conformed, require
from platewise.report.saved import tried
from platewise.runtime.pytrees import PyTree

_MAX_AXES = 32
_DOCUMENT = {
    "model": {"hidden": list[int]},
    "module": bool,
    "split": {"digest": str},
    "forms": list[Form],
    "grey_range": tuple[float, ...] | None,
    "shared_noise": bool,
}
_HELD_OUT = {"examples": int, "history": list[list[float]]} | dict.fromkeys(
    ["log_likelihood", "standard_error", "independent", "epoch"], float
)


class Fitted(NamedTuple):
    """A trained model. It holds no examples, no chains and no encoder."""

    spec: DeepLatent
    scaling: Scaling
    decoder: Decoder
    typical_curvature: np.ndarray
    spectrum: Spectrum
    summary: DeepSummary
    split: Split

    def prepared(
        self, data: Any, covariates: Any, memory: float | None = None
    ) -> tuple[Cells, Data]:
        """Return new examples as they were given, and in the model's units."""
        cells = examples.matched(data, covariates, self.scaling.form, self.scaling.covariate_form)
        return cells[0], self.scaling.apply(*cells, memory)

    def covariates_of(self, data: Any, covariates: Any, count: int) -> np.ndarray | None:
        """Return the covariates of the first examples, repeated if they are fewer than `count`."""
        forms = self.scaling.form, self.scaling.covariate_form
        values = examples.matched(data, covariates, *forms)[1].values
        return np.resize(values, (count, values.shape[1])) if values.size else None


class MismatchError(ValueError):
    """Stored arrays do not have the shapes of the pytree that they should fill."""


def by_number(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    return container.numbered(prefix, jax.tree.leaves(tree))


def like(template: PyTree, prefix: str, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Invert `by_number`. A file keeps a scalar as a vector of one."""
    leaves, structure = jax.tree.flatten(template)
    stored = container.in_order(prefix, arrays)
    found, wanted = (
        [(np.shape(x) or (1,), np.result_type(x).kind) for x in each] for each in (stored, leaves)
    )
    if found != wanted:
        raise MismatchError(prefix)
    shaped = (new.reshape(np.shape(old)) for new, old in zip(stored, leaves, strict=True))
    return jax.tree.unflatten(structure, shaped)


def write(path: container.Destination, fitted: Fitted) -> None:
    spec, scaling, decoder, typical, spectrum, summary, split = fitted
    document = {
        "kind": "deep",
        "model": spec.settings(),
        "module": spec.decoder is not None,
        "summary": summary.to_dict(),
        "split": {"digest": split.digest},
        "forms": [scaling.form._asdict(), scaling.covariate_form._asdict()],
        "grey_range": scaling.grey_range,
        "shared_noise": scaling.shared_noise,
    }
    arrays = {
        "units": scaling.units,
        "covariate_units": scaling.covariate_units,
        "marginals": np.stack(decoder.model.marginals),
        "curvature": typical,
        "singular_values": spectrum.singular_values,
        "axes": spectrum.axes,
        "unseen": np.array(split.unseen, np.int64),
    }
    arrays |= {} if scaling.bounds is None else {"bounds": scaling.bounds}
    arrays |= by_number("theta", decoder.theta)
    arrays |= probed(decoder.theta.network, "decoder", scaling.covariate_units.shape[1])
    container.write(path, document, arrays, lambda saved: read(saved, spec.decoder))


@jax.enable_x64(False)
def read(contents: Contents, module: Any) -> Fitted:
    """Rebuild a fit. A file holds a module's weights and never its code, so the user gives that."""
    document, arrays = conformed(contents.document, _DOCUMENT), contents.arrays
    if document["module"] and module is None:
        raise ModelError(
            "This fit's decoder is an Equinox module, whose code is not in the file. Open it in "
            "Python, with platewise.load(path, decoder=module), where module has the same layers."
        )
    if module is not None and not document["module"]:
        raise ModelError("This fit's decoder is an MLP. Open it without a decoder.")
    spec = dataclasses.replace(DeepLatent(**document["model"]), decoder=module)
    form, covariate_form = document["forms"]
    cells, covariates = _size(form), _size(covariate_form)
    array, grey = Shapes(arrays, cells=cells, c=covariates, d=spec.latent), document["grey_range"]
    require(cells and (grey is None or len(grey) == 2), "its examples are not described")
    units = array("units", "2 cells"), array("covariate_units", "2 c")
    bounds = array("bounds", "2 cells") if "bounds" in arrays else None
    shared = document["shared_noise"]
    scaling = Scaling(spec.likelihood, form, covariate_form, *units, grey, shared, bounds)
    if module is None:
        # Sizes in the document must not decide how much memory `first_theta` takes.
        sizes = itertools.pairwise([spec.latent + covariates, *spec.hidden, cells])
        for layer, (columns, rows) in enumerate(sizes):
            array(f"theta.{2 * layer}", f"{rows} {columns}")
    try:
        theta = like(model.first_theta(np.random.default_rng(0), spec, scaling), "theta", arrays)
    except MismatchError as error:
        raise ModelError("The decoder's layers do not match the weights in the file.") from error
    check(theta.network, "decoder", arrays)
    joint = model.model_of(scaling, Marginals(*array("marginals", "5 cells")), theta)
    split = document["split"]
    if contents.version > 1:
        split = split | {"unseen": array("unseen", "unseen", "i").tolist()}
    return Fitted(
        spec,
        scaling,
        Decoder(joint, theta, spec.latent),
        array("curvature", "d d"),
        Spectrum(array("singular_values", "d"), array("axes", "d d")),
        summary_of(document),
        conformed(split, Split),
    )


def summary_of(document: dict[str, Any]) -> DeepSummary:
    summary = conformed(document["summary"], DeepSummary, "the summary")
    held_out = summary.held_out and conformed(summary.held_out, _HELD_OUT, "the summary")
    return tried(dataclasses.replace(summary, held_out=held_out))


def probed(network: Any, name: str, num_covariates: int) -> Arrays:
    """Run a network at a few points, if it is the user's own module."""
    if not isinstance(network, Module):
        return {}
    rng, sizes = np.random.default_rng(0), {"x": math.prod(network.shape), "c": num_covariates}
    inputs = {key: rng.standard_normal((probes.COUNT, n), np.float32) for key, n in sizes.items()}
    return probes.record(name, functools.partial(_outputs, network), inputs)


def check(network: Any, name: str, arrays: Arrays) -> None:
    """Refuse a module that, with the stored weights, does not give what `probed` found."""
    probes.check(name, functools.partial(_outputs, network), arrays, f"The {name}")


def _outputs(network: Module, inputs: Arrays) -> Any:
    def of_point(point: dict[str, Any]) -> dict[str, Any]:
        return {"output": network(point["x"][:, None], point["c"][:, None])[:, 0]}

    return probes.at_each(of_point, double=False)(inputs)


def _size(form: Form) -> int:
    require(0 < len(form.shape) <= _MAX_AXES and min(form.shape) >= 0, "a shape is out of range")
    size = math.prod(form.shape)
    require(form.names is None or len(form.names) == size, "its columns are not all named")
    return size
