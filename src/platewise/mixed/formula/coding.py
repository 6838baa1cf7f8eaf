"""The columns of some terms: each factor's contrasts or indicators, multiplied out.

A term gets just the columns that earlier terms do not span, so the design has full rank. The rule,
the names and the order are those of patsy and formulaic.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
lazy from jaxtyping import Float, Int

_Terms = Iterable[Iterable[str]]
"""The texts of each term's variables."""

_Product = dict[str, bool]
"""Variables, and whether each stands as its contrasts."""


class Columns(NamedTuple):
    names: list[str]
    values: Float[np.ndarray, "columns rows"] | Int[np.ndarray, "columns rows"]


class Factor(NamedTuple):
    """Each row's level, the names of all indicators, and those of the contrasts.

    The contrasts leave out the level `baseline`. If `is_sum`, they are -1 in its rows.
    """

    codes: Int[np.ndarray, " rows"]
    indicators: list[str]
    contrasts: list[str]
    baseline: int = 0
    is_sum: bool = False

    def columns(self, as_contrasts: bool) -> Columns:
        levels = np.arange(len(self.indicators))
        kept = np.delete(levels, self.baseline) if as_contrasts else levels
        values = (kept[:, None] == self.codes[None]).view(np.int8)
        if as_contrasts and self.is_sum:
            values[:, self.codes == self.baseline] = -1
        names = self.contrasts if as_contrasts else self.indicators
        return Columns(names=[names[level] for level in kept], values=values)


def encode(terms: _Terms, variables: Mapping[str, Columns | Factor], num_rows: int) -> Columns:
    """Return the columns of the terms, given each variable's values by its text."""

    def columns(text: str, as_contrasts: bool) -> Columns:
        found = variables[text]
        return found.columns(as_contrasts) if isinstance(found, Factor) else found

    intercept = Columns(names=["Intercept"], values=np.broadcast_to(1.0, (1, num_rows)))
    parts = [
        functools.reduce(_interaction, itertools.starmap(columns, each.items()))
        if each
        else intercept
        for each in _products(terms, variables)
    ]
    values = np.concatenate([np.zeros((0, num_rows)), *(each.values for each in parts)])
    return Columns(names=[name for each in parts for name in each.names], values=values)


def _products(terms: _Terms, variables: Mapping[str, Columns | Factor]) -> Iterator[_Product]:
    """A term spans its numeric part times the contrasts of every subset of its factors."""
    spanned = set[frozenset[str]]()
    for term in terms:
        whole = {text: isinstance(variables[text], Factor) for text in term}
        choices = itertools.product(*((True, False) if x else (True,) for x in whole.values()))
        subsets = (dict(itertools.compress(whole.items(), chosen)) for chosen in choices)
        new = [each for each in subsets if frozenset(each) not in spanned]
        spanned.update(map(frozenset, new))
        yield from _merged(new)


def _merged(products: list[_Product]) -> list[_Product]:
    """Replace x, and x times a factor's contrasts, by x times all its indicators."""
    kept: list[_Product] = []
    for product in sorted(products, key=len):
        for other in kept:
            if len(product) == len(other) + 1 and other.items() <= product.items():
                [name] = product.keys() - other.keys()
                if product[name]:
                    kept = _merged([*(x for x in kept if x is not other), product | {name: False}])
                    break
        else:
            kept.append(product)
    return kept


def _interaction(first: Columns, second: Columns) -> Columns:
    names = [f"{a}:{b}" for b in second.names for a in first.names]
    values = second.values[:, None] * first.values[None]
    return Columns(names=names, values=values.reshape(len(names), values.shape[-1]))
