"""The simulated inputs. Each has a seed of its own, made from its name."""

import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from reference.panels import Panel

SIZES = ("small", "large")
FIXED = "x1 + x2 + x3"
GROUP_TERMS = {
    "none": "",
    "intercept": " + (1 | g)",
    "slopes": " + (1 + x1 | g)",
    "nested": " + (1 | h) + (1 | g)",
    "crossed": " + (1 | g) + (1 | h)",
}
SMALL_GROUPS, LARGE_GROUPS = 52, 19_000


class Rows(NamedTuple):
    """A table for a formula, with about eight rows a group. `groups` is for the large size."""

    family: str
    structure: str = "intercept"
    groups: int = LARGE_GROUPS

    @property
    def formula(self) -> str:
        response = "cbind(y, failures)" if self.family == "binomial" else "y"
        return f"{response} ~ {FIXED}{GROUP_TERMS[self.structure]}"

    def name(self, size: str) -> str:
        return f"{self.family}-{self.structure}-{self._count(size)}"

    def write(self, size: str, folder: Path) -> str:
        """Write `data.csv`, and return its size in words."""
        seed, count = zlib.crc32(self.name(size).encode()), self._count(size)
        table = Panel("bernoulli", count, (1.0,), seed, messy=True).simulate()
        table = table.assign(x2=np.exp(table.x2 / 2).round(4), x3=1 * (table.x3 > 0.4))
        table, rng = table[["x1", "x2", "x3", "g"]], np.random.default_rng([seed, 1])
        group, effects = pd.factorize(table.g)[0], rng.standard_normal((2, count))
        eta = (0.4 + 0.45 * table.x1 - 0.3 * table.x2 + 0.35 * table.x3).to_numpy()
        if self.structure != "none":
            eta = eta + 0.8 * effects[0, group]
        if self.structure == "slopes":
            eta = eta + table.x1.to_numpy() * (0.15 * effects[0] + 0.5 * effects[1])[group]
        if self.structure in ("nested", "crossed"):
            levels = round(2 * count**0.5)
            other = group % levels if self.structure == "nested" else rng.choice(levels, len(eta))
            table, eta = table.assign(h=other), eta + rng.normal(0, 0.6, levels)[other]
        table.assign(**_response(rng, self.family, eta)).to_csv(folder / "data.csv", index=False)
        return f"{len(table):,}"

    def _count(self, size: str) -> int:
        return SMALL_GROUPS if size == "small" else self.groups


class Wide(NamedTuple):
    """A table for a deep model, from a random network of five latents."""

    small: tuple[int, int] = (410, 21)
    large: tuple[int, int] = (10_500, 96)
    most_new: int = 500

    def name(self, size: str) -> str:
        return f"wide-{size}"

    def write(self, size: str, folder: Path) -> str:
        """Write `data.npy`, other examples as `new.npy`, and those with gaps as `gappy.npy`."""
        rng, (rows, columns) = (
            np.random.default_rng(zlib.crc32(self.name(size).encode())),
            getattr(self, size),
        )
        z = rng.standard_normal((rows + min(rows, self.most_new), 5))
        means = np.tanh(z @ rng.normal(0, 0.6, (5, 40))) @ rng.normal(0, 0.25, (40, columns))
        data, new = np.split(rng.normal(means, 0.4).astype(np.float32), [rows])
        gappy = np.where(rng.random(new.shape) < 0.15, np.float32("nan"), new)
        for name, values in {"data": data, "new": new, "gappy": gappy}.items():
            np.save(folder / f"{name}.npy", values)
        return f"{rows:,} x {columns}"


def imputation_error(folder: Path, filled: Path) -> float:
    """Return the root mean squared error in the gaps."""
    misses = np.load(filled) - np.load(folder / "new.npy")
    return float(np.sqrt(np.mean(misses[np.isnan(np.load(folder / "gappy.npy"))] ** 2)))


def _response(rng: np.random.Generator, family: str, eta: np.ndarray) -> dict[str, np.ndarray]:
    mean, chance = np.exp(eta), 1 / (1 + np.exp(-eta))
    if family == "binomial":
        trials = rng.integers(1, 12, len(eta))
        successes = rng.binomial(trials, chance)
        return {"y": successes, "failures": trials - successes}
    draws = {
        "gaussian": lambda: rng.normal(eta, 0.9),
        "student_t": lambda: eta + 0.7 * rng.standard_t(5, len(eta)),
        "lognormal": lambda: rng.lognormal(eta, 0.6),
        "gamma": lambda: rng.gamma(3, mean / 3),
        "beta": lambda: rng.beta(14 * chance, 14 * (1 - chance)).clip(1e-6, 1 - 1e-6),
        "bernoulli": lambda: rng.binomial(1, chance),
        "ordinal": lambda: 1 + np.digitize(rng.logistic(eta), [-1.4, -0.2, 0.7, 1.9]),
    }
    y = draws[family]() if family in draws else _counts(rng, family, mean)
    return {"y": y.round(7)}


def _counts(rng: np.random.Generator, family: str, mean: np.ndarray) -> np.ndarray:
    def draw(mean: np.ndarray) -> np.ndarray:
        return rng.poisson(mean if family.endswith("poisson") else rng.gamma(2.5, mean / 2.5))

    y = draw(mean)
    while family.startswith("hurdle") and not y.all():
        y[y == 0] = draw(mean[y == 0])
    has_zeros = family.startswith(("hurdle", "zero_inflated"))
    return y * (rng.random(len(y)) > 0.25) if has_zeros else y
