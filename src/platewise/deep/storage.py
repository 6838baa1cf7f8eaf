"""All that a deep fit holds, and its place in a file."""

import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import jax
import numpy as np

from platewise.deep import model, saved_weights
from platewise.deep.decoder import Decoder
from platewise.deep.examples import Cells, Form
from platewise.deep.model import Marginals
from platewise.deep.postfit.spectrum import Spectrum
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent
from platewise.deep.summary import DeepSummary
from platewise.deep.train.held_out import Split
from platewise.errors import ModelError
from platewise.io.archive import container
from platewise.io.archive.container import Contents
from platewise.io.archive.schema import Shapes, conformed, require
from platewise.report.saved import tried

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


class TrainedModel(NamedTuple):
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
        cells = self.scaling.matched(data, covariates)
        return cells[0], self.scaling.apply(*cells, memory)

    def covariates_of(self, data: Any, covariates: Any, count: int) -> np.ndarray | None:
        """Return the covariates of the first examples, repeated if they are fewer than `count`."""
        values = self.scaling.matched(data, covariates)[1].values
        return np.resize(values, (count, values.shape[1])) if values.size else None


def write(path: container.Destination, fitted: TrainedModel) -> None:
    spec, scaling, decoder = fitted.spec, fitted.scaling, fitted.decoder
    document = {
        "kind": "deep",
        "model": spec.settings(),
        "module": spec.decoder is not None,
        "summary": fitted.summary.to_dict(),
        "split": {"digest": fitted.split.digest},
        "forms": [scaling.form._asdict(), scaling.covariate_form._asdict()],
        "grey_range": scaling.grey_range,
        "shared_noise": scaling.shared_noise,
    }
    arrays = {
        "units": scaling.units,
        "covariate_units": scaling.covariate_units,
        "marginals": np.stack(decoder.model.marginals),
        "curvature": fitted.typical_curvature,
        "singular_values": fitted.spectrum.singular_values,
        "axes": fitted.spectrum.axes,
        "unseen": np.array(fitted.split.unseen, np.int64),
    }
    arrays |= {} if scaling.bounds is None else {"bounds": scaling.bounds}
    arrays |= saved_weights.by_number("theta", decoder.theta)
    arrays |= saved_weights.probed(
        decoder.theta.network, "decoder", scaling.covariate_units.shape[1]
    )
    container.write(path, document, arrays, lambda saved: read(saved, spec.decoder))


@jax.enable_x64(False)
def read(contents: Contents, module: Any) -> TrainedModel:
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
    scaling = Scaling(
        likelihood=spec.likelihood,
        form=form,
        covariate_form=covariate_form,
        units=array("units", "2 cells"),
        covariate_units=array("covariate_units", "2 c"),
        grey_range=grey,
        shared_noise=document["shared_noise"],
        bounds=array("bounds", "2 cells") if "bounds" in arrays else None,
    )
    if module is None:
        # Sizes in the document must not decide how much memory `first_theta` takes.
        sizes = itertools.pairwise([spec.latent + covariates, *spec.hidden, cells])
        for layer, (columns, rows) in enumerate(sizes):
            array(f"theta.{2 * layer}", f"{rows} {columns}")
    template = model.first_theta(np.random.default_rng(0), spec, scaling)
    refusal = ModelError("The decoder's layers do not match the weights in the file.")
    theta = saved_weights.like(template, "theta", arrays, refusal)
    saved_weights.check(theta.network, "decoder", arrays)
    joint = model.model_of(scaling, Marginals._make(array("marginals", "5 cells")), theta)
    split = document["split"]
    if contents.version > 1:
        split = split | {"unseen": array("unseen", "unseen", "i").tolist()}
    return TrainedModel(
        spec=spec,
        scaling=scaling,
        decoder=Decoder(model=joint, theta=theta, latent=spec.latent),
        typical_curvature=array("curvature", "d d"),
        spectrum=Spectrum(array("singular_values", "d"), array("axes", "d d")),
        summary=summary_of(document),
        split=conformed(split, Split),
    )


def summary_of(document: dict[str, Any]) -> DeepSummary:
    summary = conformed(document["summary"], DeepSummary, "the summary")
    held_out = summary.held_out and conformed(summary.held_out, _HELD_OUT, "the summary")
    return tried(dataclasses.replace(summary, held_out=held_out))


def _size(form: Form) -> int:
    require(0 < len(form.shape) <= _MAX_AXES and min(form.shape) >= 0, "a shape is out of range")
    size = math.prod(form.shape)
    require(form.names is None or len(form.names) == size, "its columns are not all named")
    return size
