"""A mixed model's fit as a document and arrays. docs/file-format.md describes them."""

import dataclasses
import json
from typing import Any

import numpy as np

from platewise.errors import ModelError
from platewise.io import archive
from platewise.io.files import PathLike
from platewise.mixed import families, formula
from platewise.mixed.design import Grouping
from platewise.mixed.effects import NUM_DRAWS, Drawn, Expanded
from platewise.mixed.families import Family, outcomes
from platewise.mixed.fitted import Fitted, Signature
from platewise.mixed.predictor import Linear, Predictor
from platewise.report.summary import Summary

_VERSION = 2
_FORMS = {"drawn": Drawn, "expanded": Expanded}

Arrays = dict[str, np.ndarray]


def write(path: PathLike, fitted: Fitted) -> None:
    predictor, factors = fitted.predictor, []
    arrays = {name: getattr(predictor, name) for name in ("loadings", "to_orthonormal")}
    for j, linear in enumerate(predictor.linears):
        arrays |= {f"linear.{j}.{name}": array for name, array in linear._asdict().items()}
    for j, (grouping, effects) in enumerate(
        zip(predictor.groupings, fitted.effects(), strict=True)
    ):
        # Millions of labels would not fit in the header.
        labels = np.frombuffer(json.dumps(grouping.levels).encode(), np.uint8)
        own = vars(effects) | {"levels": labels, "codes": grouping.codes}
        arrays |= {f"factor.{j}.{name}": array for name, array in own.items()}
        form, names = type(effects).__name__.lower(), predictor.effect_names[j]
        factors.append({"effect_names": names, "effect_form": form, "numeric": grouping.numeric})
    document = {
        "kind": "mixed",
        "summary": fitted.summary.to_dict(),
        "state": predictor.state,
        "family": _described(predictor.family),
        "factors": factors,
        "num_draws": predictor.num_draws,
        "signature": fitted.signature,
    }
    archive.write(path, document, arrays | {"draws": fitted.draws}, _VERSION)


def read(document: dict[str, Any], arrays: Arrays, own_family: Family | None) -> Fitted:
    """Rebuild what `write` wrote. Its formula is checked like any other."""
    if "factors" not in document:
        document, arrays = _from_version_1(document, arrays)
    summary = Summary.from_dict(document["summary"])
    texts = {key: text for key, text in summary.model.items() if key not in ("family", "link")}
    parsed, family = formula.parse(**texts), _family(document["family"], own_family)
    groupings, effects = [], []
    for j, (columns, factor) in enumerate(zip(parsed.groupings, document["factors"], strict=True)):
        levels, form = (
            json.loads(arrays[f"factor.{j}.levels"].tobytes()),
            _FORMS[factor["effect_form"]],
        )
        groupings.append(Grouping(columns, levels, factor["numeric"], arrays[f"factor.{j}.codes"]))
        effects.append(form(*(arrays[f"factor.{j}.{x.name}"] for x in dataclasses.fields(form))))
    linears = [
        Linear(*(arrays[f"linear.{j}.{name}"] for name in Linear._fields))
        for j in range(1 + len(family.extras))
    ]
    names = [factor["effect_names"] for factor in document["factors"]]
    rest = linears, arrays["loadings"], arrays["to_orthonormal"], document["num_draws"]
    predictor = Predictor(parsed, family, document["state"], groupings, names, *rest)
    signature = document["signature"] and Signature(*document["signature"])
    return Fitted(summary, arrays["draws"], predictor, lambda: effects, signature)


def _described(family: Family) -> dict[str, Any]:
    extras = [[extra.name, extra.link] for extra in family.extras]
    own = {"name": family.name, "support": family.support, "link": family.link}
    return own | {"extras": extras, "levels": list(family.levels)}


def _family(saved: dict[str, Any], own: Family | None) -> Family:
    if saved["name"] == "ordinal":
        return outcomes.ordinal(saved["link"], tuple(saved["levels"]))
    if saved["name"] in families.NAMES:
        return families.named(saved["name"], saved["link"])
    if not isinstance(own, Family) or _described(own) != saved:
        raise ModelError(
            f"This fit has the family {saved['name']!r}, whose code is not stored. Load it in "
            "Python with family=, and one of the same name, support, link and extras."
        )
    return own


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
