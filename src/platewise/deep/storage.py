"""All that a deep fit holds, and its place in a file."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from platewise.deep import examples, model
from platewise.deep.decoder import Decoder
from platewise.deep.examples import Cells, Form
from platewise.deep.held_out import Split
from platewise.deep.model import Marginals
from platewise.deep.scaling import Data, Scaling
from platewise.deep.spec import DeepLatent
from platewise.deep.spectrum import Spectrum
from platewise.deep.summary import DeepSummary
from platewise.errors import ModelError
from platewise.io import archive
from platewise.io.files import PathLike
from platewise.model.space import PyTree


class Fitted(NamedTuple):
    """A trained model. It holds no examples, no chains and no encoder."""

    spec: DeepLatent
    scaling: Scaling
    decoder: Decoder
    typical_curvature: np.ndarray
    spectrum: Spectrum
    summary: DeepSummary
    split: Split

    def prepared(self, data: Any, covariates: Any) -> tuple[Cells, Data]:
        """Return new examples as they were given, and in the model's units."""
        cells = examples.matched(data, covariates, self.scaling.form, self.scaling.covariate_form)
        return cells[0], self.scaling.apply(*cells)

    def covariates_of(self, data: Any, covariates: Any, count: int) -> np.ndarray | None:
        """Return the covariates of the first examples, repeated if they are fewer than `count`."""
        forms = self.scaling.form, self.scaling.covariate_form
        values = examples.matched(data, covariates, *forms)[1].values
        return np.resize(values, (count, values.shape[1])) if values.size else None


class MismatchError(ValueError):
    """Stored arrays do not have the shapes of the pytree that they should fill."""


def by_number(prefix: str, tree: PyTree) -> dict[str, np.ndarray]:
    return {f"{prefix}.{index}": np.asarray(x) for index, x in enumerate(jax.tree.leaves(tree))}


def like(template: PyTree, prefix: str, arrays: Mapping[str, np.ndarray]) -> PyTree:
    """Invert `by_number`. A file keeps a scalar as a vector of one."""
    leaves, structure = jax.tree.flatten(template)
    count = sum(name.startswith(f"{prefix}.") for name in arrays)
    stored = [arrays[f"{prefix}.{index}"] for index in range(count)]
    if [x.shape or (1,) for x in stored] != [np.shape(x) or (1,) for x in leaves]:
        raise MismatchError(prefix)
    shaped = (new.reshape(np.shape(old)) for new, old in zip(stored, leaves, strict=True))
    return jax.tree.unflatten(structure, shaped)


def write(path: PathLike, fitted: Fitted) -> None:
    spec, scaling, decoder, typical, spectrum, summary, split = fitted
    document = {
        "kind": "deep",
        "model": spec.settings(),
        "module": spec.decoder is not None,
        "summary": summary.to_dict(),
        "split": split._asdict(),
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
    }
    archive.write(path, document, arrays | by_number("theta", decoder.theta))


@jax.enable_x64(False)
def read(document: dict[str, Any], arrays: dict[str, np.ndarray], module: Any) -> Fitted:
    """Rebuild a fit. A file holds a module's weights and never its code, so the user gives that."""
    if document["module"] and module is None:
        raise ModelError(
            "This fit's decoder is an Equinox module, whose code is not in the file. Open it in "
            "Python, with platewise.load(path, decoder=module), where module has the same layers."
        )
    if module is not None and not document["module"]:
        raise ModelError("This fit's decoder is an MLP. Open it without a decoder.")
    spec = dataclasses.replace(DeepLatent(**document["model"]), decoder=module)
    form, covariate_form = (Form(tuple(x["shape"]), x["names"]) for x in document["forms"])
    units = arrays["units"], arrays["covariate_units"]
    grey, shared = document["grey_range"], document["shared_noise"]
    scaling = Scaling(spec.likelihood, form, covariate_form, *units, grey, shared)
    try:
        theta = like(model.first_theta(np.random.default_rng(0), spec, scaling), "theta", arrays)
    except MismatchError as error:
        raise ModelError("The decoder's layers do not match the weights in the file.") from error
    joint = model.model_of(scaling, Marginals(*arrays["marginals"]), theta)
    return Fitted(
        spec,
        scaling,
        Decoder(joint, theta, spec.latent),
        arrays["curvature"],
        Spectrum(arrays["singular_values"], arrays["axes"]),
        DeepSummary.from_dict(document["summary"]),
        Split(**document["split"]),
    )
