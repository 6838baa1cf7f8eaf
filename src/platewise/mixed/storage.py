"""A mixed model's fit as a document and arrays. docs/file-format.md describes them."""

import json
from typing import Any, Literal

import numpy as np

from platewise.errors import ModelError
from platewise.io.archive import container, schema
from platewise.io.archive.container import Arrays, Contents
from platewise.io.archive.schema import Shapes, conformed, require
from platewise.io.tables.labels import compact
from platewise.mixed import families
from platewise.mixed.coefficients import Coefficients
from platewise.mixed.effects import NUM_DRAWS, Drawn, Effects, Expanded
from platewise.mixed.families import Family, custom_family, outcomes
from platewise.mixed.fitted import Fitted
from platewise.mixed.formula import parser
from platewise.mixed.formula.groupings import Grouping
from platewise.mixed.predictor import Linear, Predictor
from platewise.mixed.signature import Signature
from platewise.report.saved import summary_of

_FACTOR = {
    "effect_names": list[str],
    "effect_form": Literal["drawn", "expanded"],
    "numeric": list[bool],
}
_DOCUMENT = {
    "state": dict[str, dict[str, Any]],
    "family": {"name": str, "link": str, "levels": list[str]},
    "factors": list[_FACTOR],  # type: ignore[valid-type]
    "num_draws": int,
    "signature": Signature | None,
}


def write(path: container.Destination, fitted: Fitted) -> None:
    predictor, factors = fitted.predictor, []
    arrays = {name: getattr(predictor, name) for name in ("loadings", "to_orthonormal")}
    for j, linear in enumerate(predictor.linears):
        arrays |= {f"linear.{j}.{name}": array for name, array in linear._asdict().items()}
    for j, effects in enumerate(fitted.effects()):
        grouping = predictor.groupings[j]
        # Millions of labels would not fit in the header.
        labels = np.frombuffer(json.dumps([x.tolist() for x in grouping.levels]).encode(), np.uint8)
        parts = vars(effects) | {"levels": labels, "codes": grouping.codes}
        arrays |= {f"factor.{j}.{name}": array for name, array in parts.items()}
        form, names = type(effects).__name__.lower(), predictor.effect_names[j]
        factors.append({"effect_names": names, "effect_form": form, "numeric": grouping.numeric})
    if fitted.coefficients is not None:
        arrays |= {f"maximum.{name}": x for name, x in fitted.coefficients._asdict().items()}
    document = {
        "kind": "mixed",
        "summary": fitted.summary.to_dict(),
        "state": predictor.state,
        "family": _described(predictor.family),
        "factors": factors,
        "num_draws": predictor.num_draws,
        "signature": fitted.signature,
    }
    family, arrays["draws"] = predictor.family, fitted.draws
    if family.name not in families.NAMES:
        arrays |= custom_family.record(family)
    container.write(path, document, arrays, lambda saved: read(saved, family))


def read(contents: Contents, given: Family | None) -> Fitted:
    """Rebuild what `write` wrote. Its formula is checked like any other."""
    document, arrays = _from_version_1(*contents[:2]) if contents.version == 1 else contents[:2]
    document, summary = conformed(document, _DOCUMENT), summary_of(document)
    names = [factor["effect_names"] for factor in document["factors"]]
    count, width = document["num_draws"], sum(map(len, names))
    array = Shapes(arrays, parameters=len(summary.parameters), N=count, D=width)
    draws = array("draws", "S parameters")
    require(draws.size and 0 < count <= len(draws), "its number of draws is out of range")
    texts = {key: text for key, text in summary.model.items() if key not in ("family", "link")}
    parsed, family = parser.parse(**texts), _family(document["family"], given, arrays)
    parsed, groupings, effects = parsed.for_state(document["state"]), [], []
    for j, (columns, factor) in enumerate(zip(parsed.groupings, document["factors"], strict=True)):
        array.sizes[f"d{j}"] = len(factor["effect_names"])
        groupings.append(_grouping(array, j, columns, factor["numeric"]))
        effects.append(_effects(array, j, factor["effect_form"]))
    linears = [_linear(array, j) for j in range(1 + len(family.extras))]
    predictor = Predictor(
        formula=parsed,
        family=family,
        state=document["state"],
        groupings=groupings,
        effect_names=names,
        linears=linears,
        loadings=array("loadings", "S D D"),
        to_orthonormal=array("to_orthonormal", "D D"),
        num_draws=count,
    )
    is_maximum, size = "maximum.estimate" in arrays, linears[0].coefficients.shape[1]
    return Fitted(
        summary=summary,
        draws=draws,
        predictor=predictor,
        effects=lambda: effects,
        signature=document["signature"],
        coefficients=_coefficients(array, size) if is_maximum else None,
    )


def _coefficients(array: Shapes, size: int) -> Coefficients:
    return Coefficients(
        estimate=array("maximum.estimate", f"{size}"),
        root=array("maximum.root", f"{size} {size}"),
        slopes=array("maximum.slopes", f"errors {size} {size}"),
    )


def _grouping(array: Shapes, j: int, columns: tuple[str, ...], numeric: list[bool]) -> Grouping:
    text = array(f"factor.{j}.levels", f"bytes{j}", "u").tobytes()
    levels = conformed(schema.parsed(text), list[list[str]], "a factor's labels")
    codes = array(f"factor.{j}.codes", f"M{j} {len(columns)}", "i")
    require(len(levels) == len(numeric) == len(columns), "a factor's columns are not its formula's")
    is_known = (codes >= 0) & (codes < np.array([list(map(len, levels))]))
    require(codes.size and is_known.all(), "a group has no label")
    return Grouping(columns=columns, levels=[*map(compact, levels)], numeric=numeric, codes=codes)


def _effects(array: Shapes, j: int, form: str) -> Effects:
    def part(name: str, axes: str, kinds: str = "f") -> np.ndarray:
        return array(f"factor.{j}.{name}", axes.replace("#", str(j)), kinds)

    if form == "drawn":
        return Drawn(part("draws", "M# d# N"))
    mean, regions = part("mean", "R# M# d#"), part("regions", "N", "i")
    require(0 <= regions.min() <= regions.max() < len(mean), "a draw has no region")
    return Expanded(
        mean=mean,
        slope=part("slope", "R# M# d# T"),
        root=part("root", "R# M# d# d#"),
        skew=part("skew", "R# M# d# d# d#"),
        regions=regions,
        deviations=part("deviations", "N T"),
    )


def _linear(array: Shapes, j: int) -> Linear:
    kept = array(f"linear.{j}.kept", f"columns{j}", "b")
    aliases = array(f"linear.{j}.aliases", f"{kept.sum()} {len(kept) - kept.sum()}")
    coefficients = array(f"linear.{j}.coefficients", f"S {kept.sum()}")
    return Linear(kept=kept, aliases=aliases, coefficients=coefficients)


def _described(family: Family) -> dict[str, Any]:
    extras = [[extra.name, extra.link] for extra in family.extras]
    described = {"name": family.name, "support": family.support, "link": family.link}
    return described | {"extras": extras, "levels": list(family.levels)}


def _family(saved: dict[str, Any], given: Family | None, arrays: Arrays) -> Family:
    if saved["name"] == "ordinal":
        require(len(saved["levels"]) <= len(arrays), "it lacks some levels' thresholds")
        return outcomes.ordinal(saved["link"], tuple(saved["levels"]))
    if saved["name"] in families.NAMES:
        return families.named(saved["name"], saved["link"])
    if not isinstance(given, Family) or _described(given) != saved:
        raise ModelError(
            f"This fit has the family {saved['name']!r}, whose code is not stored. Load it in "
            "Python with family=, and one of the same name, support, link and extras."
        )
    custom_family.check(given, arrays)
    return given


def _from_version_1(document: dict[str, Any], arrays: Arrays) -> tuple[dict[str, Any], Arrays]:
    """That version had one factor, and sigma as its only extra."""
    factor = {key: document[key] for key in ("effect_names", "effect_form")}
    family = _described(families.named(document["summary"]["family"]))
    factors = [factor | {"numeric": document["grouping_numeric"]}]
    changes = {"family": family, "factors": factors, "num_draws": NUM_DRAWS, "signature": None}
    moved = {f"linear.0.{name}": arrays[name] for name in Linear._fields}
    moved |= {f"factor.0.{key.split('.')[1]}": x for key, x in arrays.items() if "." in key}
    if family["extras"]:
        sigma = Linear.of_one_number(np.log(arrays["draws"][:, -1:]))
        moved |= {f"linear.1.{name}": array for name, array in sigma._asdict().items()}
    return document | changes, arrays | moved
