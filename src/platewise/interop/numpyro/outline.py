"""What a fit remembers of a NumPyro model, by which it knows the model and its data again."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from platewise.errors import DataError, listed
from platewise.interop import pytree_json
from platewise.interop.numpyro.arguments import Arguments, Cut
from platewise.interop.numpyro.factorisation import Factorisation
from platewise.interop.numpyro.graph import Values
from platewise.interop.numpyro.sites import SiteRecorder
from platewise.interop.numpyro.whole import Whole
from platewise.io.archive import container, probes
from platewise.io.archive.container import Arrays, Contents

# Arguments beyond these are likelier to be data than settings.
_MAX_SYNTHETIC, _MAX_CHARACTERS = 2**20, 10_000


class Outline(NamedTuple):
    """The structure of a split model, with none of its data.

    Attributes:
        roles: Each site's.
        theta: The shape of each global latent, unconstrained.
        shapes: Those of the arguments that are cut.
        dtypes: Those of all the numeric arguments.
        local: The sites that have a term for each group or row.
        precision: That of the rows.
    """

    plate: str
    index: str | None  # type: ignore[assignment]
    rows: tuple[str, ...]
    cut: Cut
    roles: dict[str, str]
    theta: dict[str, tuple[int, ...]]
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, str]
    local: list[str]
    precision: Literal["float32", "float64"]

    @staticmethod
    def of(pieces: Factorisation, rows: tuple[str, ...], dtype: type) -> Outline:
        whole, arrays = pieces.whole, pieces.whole.arguments.arrays
        return Outline(
            plate=whole.plate,
            index=whole.arguments.index,
            rows=rows,
            cut=pieces.cut,
            roles=whole.roles,
            theta={name: x.shape for (kind, name), x in whole.latents.items() if kind == "theta"},
            shapes={name: arrays[name].shape for name in pieces.cut.arrays},
            dtypes={name: array.dtype.name for name, array in arrays.items()},
            local=[name for name, level in pieces.levels.items() if level != "theta"],
            precision="float32" if dtype == np.float32 else "float64",
        )

    def factorise(self, function: Callable[..., Any], data: Any) -> Factorisation:
        """Split the model on new data, which must have the structure of the old."""
        arguments = Arguments.of(function, data, self.index, self.rows).like(self.dtypes)
        whole = Whole.of(function, arguments, self.plate)
        if changed := sorted({name for name, _ in whole.roles.items() ^ self.roles.items()}):
            raise DataError(f"With the new data, the site {listed(changed)} is not as in the fit.")
        for name, shape in self.theta.items():
            if getattr(whole.latents.get(("theta", name)), "shape", None) != shape:
                raise DataError(
                    f"With the new data the global site {name!r} has another shape than in the fit."
                )
        for name, (kind, position) in self.cut.arrays.items():
            shape = list(self.shapes[name])
            shape[position] = whole.sizes[kind]
            if (found := np.shape(arguments.leaves.get(name, 0))) != tuple(shape):
                raise DataError(f"In the new data {name!r} has shape {found}, not {tuple(shape)}.")
        return Factorisation.of(whole, self.cut)

    def record(self, whole: Whole, latents: Values) -> tuple[dict[str, Any], Arrays]:
        """Run the model on one made-up group, whose latents are given for each of some points.

        The arguments that all groups share may be observations too, so no file holds them. One
        probe makes them up, and can be checked at once. The other waits for the real ones.
        """
        inputs = {f"latent.{name}": values for (_, name), values in latents.items()}
        for seed, ((_, name), rows) in enumerate(whole.arguments.split(self.cut).items()):
            at = 1 + self.cut.arrays[name].position
            inputs[f"data.{name}"] = np.expand_dims(probes.synthetic_rows(rows, seed), at)
        code = self._code(whole.function, whole.arguments, self.local)
        arrays, leaves = probes.record("groups", code, inputs), []
        document = {"kind": "numpyro", "outline": self._asdict(), "arguments": None}
        with contextlib.suppress(pytree_json.EncodingError):
            document["arguments"] = pytree_json.encode(self._synthetic(whole.arguments), leaves)
            arrays |= container.numbered("argument", leaves)
            code = self._code_on_synthetic(whole.function, Contents(document, arrays))
            arrays |= probes.record("model", code, inputs, warn=False)
        return document, arrays

    def check_model(self, function: Callable[..., Any], saved: Contents) -> None:
        """Refuse a function whose sites are not what `record` found."""
        probes.check("model", self._code_on_synthetic(function, saved), saved.arrays, "The model")

    def check_groups(self, whole: Whole, arrays: Arrays) -> None:
        """Refuse new data under which a group has another density than in the fit."""
        what = "With these values of the arguments that all groups share, the model"
        code = self._code(whole.function, whole.arguments, self.local)
        probes.check("groups", code, arrays, what)

    def _synthetic(self, arguments: Arguments) -> dict[str, Any]:
        """Return the arguments that were given, for one group and one row, with made-up arrays."""
        types, concrete = arguments.shrunk(self.cut, {"group": 1, "row": 1})
        leaves = concrete | {name: np.zeros(x.shape, x.dtype) for (_, name), x in types.items()}
        for seed, (name, array) in enumerate(arguments.arrays.items()):
            if name not in leaves:
                if array.size > _MAX_SYNTHETIC:
                    raise pytree_json.EncodingError(name)
                leaves[name] = probes.synthetic_array(array, seed)
        if sum(len(str(x)) for x in arguments.leaves.values() if np.isscalar(x)) > _MAX_CHARACTERS:
            raise pytree_json.EncodingError("constants")
        keywords = jax.tree.unflatten(arguments.structure, (arguments.leaves | leaves).values())
        return {name: keywords[name] for name in arguments.given}

    def _code_on_synthetic(self, function: Callable[..., Any], saved: Contents) -> probes.Code:
        encoded, arrays = saved.document["arguments"], saved.arrays

        def code(inputs: Arrays) -> Any:
            data = pytree_json.decode(encoded, container.in_order("argument", arrays))
            return self._code(function, Arguments.of(function, data, self.index, self.rows))(inputs)

        return code

    def _code(
        self, function: Callable[..., Any], arguments: Arguments, only: list[str] | None = None
    ) -> probes.Code:
        """Return each site's log density and value, or `only` some sites' log densities."""
        concrete = arguments.shrunk(self.cut, {"group": 1, "row": 1})[1]

        def of_point(point: dict[str, Any]) -> dict[str, Any]:
            data = {name: point[f"data.{name}"] for name in self.cut.arrays}
            run = SiteRecorder(
                lambda name, shape, _: point.get(f"latent.{name}", jnp.zeros(shape)).reshape(shape),
                dict.fromkeys(self.cut.plates, 1),
                is_probe=True,
            )
            values = run.through(function, arguments.keywords(data | concrete)).values
            terms = {name: jnp.sum(x) for (kind, name), x in values.items() if kind == "term"}
            if only is not None:
                return {name: terms[name] for name in only}
            return terms | {f"{at[1]}'s value": x for at, x in values.items() if at[0] == "value"}

        return probes.at_each(of_point)
