"""Response types. Each reads and checks one kind of response, and says how a fit of it starts and
what a draw of it needs. A family names its type by its `support`.
"""

import abc
import ast
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from platewise.errors import DataError, FormulaError, listed
from platewise.io.tables.table import Table, quoted
from platewise.mixed.families.links import LINKS
from platewise.mixed.formula import evaluation, expressions, variables
from platewise.mixed.formula.expressions import Expression, State
from platewise.mixed.formula.parser import Formula

_MAX_LEVELS = 30


class Response(NamedTuple):
    """The response of every row: a value, or successes out of `trials`, and any weight."""

    values: np.ndarray
    trials: np.ndarray | None = None
    weights: np.ndarray | None = None

    def total(self, values: np.ndarray | None = None) -> float:
        """Add up a number for each row, or else 1, with the rows' weights."""
        values = np.ones(len(self.values)) if values is None else values
        return float(values.sum() if self.weights is None else values @ self.weights)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ResponseReader:
    """Reads the response of a table's rows, for the `family` that its refusals name.

    What `state` lacks is learned, and `notes` gains a line on how the response was coded.
    """

    formula: Formula
    table: Table
    family: str
    state: State = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def frequencies(self) -> np.ndarray | None:
        formula = self.formula
        if not formula.weights or formula.precisions:
            return None
        return self.table.numbers(formula.weights[0])

    def numbers(self, expression: Expression) -> np.ndarray:
        return evaluation.numbers(expression, self.table, self.state)

    def measurements(self) -> np.ndarray:
        if variables.is_factor(response := self.formula.response, self.table):
            raise DataError(
                f"A {self.family} response is a number, but {response.text} holds labels. For two "
                "labels, use the family 'bernoulli'."
            )
        return self.numbers(response)

    def counts(self, expression: Expression, values: np.ndarray, hint: str = "") -> np.ndarray:
        """Round an expression's values. The `hint` is for a negative one."""
        if (wrong := _is_no_count(values)).any():
            value = values[row := wrong.argmax()]
            raise DataError(
                f"A {self.family} count is a whole number that is not negative, but "
                f"{expression.text} is {value:.10g} in {self.table.place(row)}."
                + (hint if value < 0 else "")
            )
        return np.round(values)

    def require(self, allowed: str, values: np.ndarray, wrong: np.ndarray, hint: str = "") -> None:
        if wrong.any():
            raise DataError(
                f"A {self.family} response is {allowed}, but {self.formula.response.text} is "
                f"{values[wrong.argmax()]:g} in {self.table.place(wrong.argmax())}.{hint}"
            )

    def outcomes(self) -> tuple[np.ndarray, str]:
        """Return 1 for a success and 0 for a failure, and say what a success is."""
        response, table, state = self.formula.response, self.table, self.state
        if variables.is_factor(response, table):
            if response.text not in state:
                variables.learn_levels(response, table, state)
            if len(levels := state[response.text]["levels"]) > 2:
                raise DataError(
                    f"A {self.family} response has two values, but {response.text} has "
                    f"{len(levels)}: {listed(levels)}."
                )
            codes = variables.codes(response, table, state)
            return codes.astype(float), f"{response.text} = {levels[-1]!r}"
        values = self.numbers(response)
        hint = (
            " Write a comparison such as 'y > 1 ~ ...', or for counts use "
            "'cbind(successes, failures) ~ ...' with the family 'binomial'."
        )
        self.require("0 or 1", values, (values != 0) & (values != 1), hint)
        is_column = response.columns == (response.text.strip("`"),)
        return values, f"{response.text} = 1 (true)" if is_column else response.text


def _is_no_count(values: np.ndarray) -> np.ndarray:
    # A proportion times its trials is a whole number only up to rounding.
    whole = np.round(values)
    return (whole < 0) | (np.abs(values - whole) > 1e-6) | (whole > 2**53)


class ResponseType(abc.ABC):
    """The values that a response can take.

    Attributes:
        is_count: Whether it counts events, so that an offset is the log of an exposure.
        is_categorical: Whether each trial only shows between which thresholds a latent variable is.
        is_ordered: Whether those thresholds are parameters, which take the intercept's place.
        is_measurement: Whether least squares on the link of each value gives a start.
        ends: The outcomes at the ends of its range that a coefficient can run to infinity for.
    """

    is_discrete = True
    is_count = is_categorical = is_ordered = is_measurement = has_trials = False
    ends: tuple[str, ...] = ()

    @abc.abstractmethod
    def values(self, reader: ResponseReader) -> np.ndarray:
        """Return one number for each row, refusing any outside the support."""

    def read(self, reader: ResponseReader) -> Response:
        frequencies, response = reader.frequencies(), reader.formula.response
        if response.call == "cbind":
            raise FormulaError(
                f"{response.text} needs the family 'binomial', not {reader.family!r}."
            )
        return Response(self.values(reader), weights=frequencies)

    def mean_parts(self, response: Response) -> np.ndarray:
        """Return a total and a count, which add up over pieces. `centre` takes their ratio."""
        return np.array([response.total(response.values), response.total(response.trials)])

    def centre(self, link: str, mean: float) -> float:
        """Return the eta that suits the response as a whole, from which a fit starts."""
        return float(LINKS[link].forward(mean))

    def columns_to_draw(self, formula: Formula) -> list[str]:
        """Name the columns that a new response needs, though its mean does not."""
        return formula.precisions

    def draw_arguments(self, reader: ResponseReader) -> list[np.ndarray]:
        """Return what `Family.draw` takes after the extras, with a row for each of the table's."""
        return []


@dataclasses.dataclass(frozen=True)
class Continuous(ResponseType):
    """Numbers strictly between two limits."""

    description: str
    lower: float = -math.inf
    upper: float = math.inf
    is_measurement: bool = True
    is_discrete = False

    def values(self, reader: ResponseReader) -> np.ndarray:
        values = reader.measurements()
        reader.require(self.description, values, (values <= self.lower) | (values >= self.upper))
        return values


class Count(ResponseType):
    is_count, ends = True, ("zero",)

    def values(self, reader: ResponseReader) -> np.ndarray:
        return reader.counts(reader.formula.response, reader.measurements())


class Binary(ResponseType):
    is_categorical, ends = True, ("zero", "a success")

    def values(self, reader: ResponseReader) -> np.ndarray:
        values, success = reader.outcomes()
        reader.notes.append(f"A success is {success}.")
        return values


class Trials(ResponseType):
    """Successes, from `cbind`, from a share whose weights are its trials, or one at a time."""

    is_categorical = has_trials = True
    ends = Binary.ends

    def values(self, reader: ResponseReader) -> np.ndarray:
        return Binary().values(reader)

    def read(self, reader: ResponseReader) -> Response:
        frequencies = reader.frequencies()
        if reader.formula.response.call == "cbind":
            successes, failures = self._counts(reader)
            return Response(successes, trials=successes + failures, weights=frequencies)
        if frequencies is not None:
            return self._of_shares(reader, frequencies)
        return Response(self.values(reader), trials=np.ones(len(reader.table)))

    def columns_to_draw(self, formula: Formula) -> list[str]:
        response = formula.response
        return list(response.columns) if response.call == "cbind" else formula.weights

    def draw_arguments(self, reader: ResponseReader) -> list[np.ndarray]:
        counts = self._counts(reader) or [np.ones(len(reader.table))]
        return [np.sum(counts, axis=0)[:, None]]

    def _counts(self, reader: ResponseReader) -> list[np.ndarray]:
        """Return the counts that add up to the trials: the halves of `cbind`, or any weights."""
        response, hint = reader.formula.response, " Are there more successes than trials?"
        if response.call == "cbind":
            parts = map(response.argument, (0, 1))
        else:
            parts = map(expressions.column, reader.formula.weights)
        return [reader.counts(each, reader.numbers(each), hint) for each in parts]

    def _of_shares(self, reader: ResponseReader, trials: np.ndarray) -> Response:
        if variables.is_factor(response := reader.formula.response, reader.table):
            shares, success = reader.outcomes()
        else:
            shares, success = reader.numbers(response), response.text
        counts = np.array([shares * trials, (1 - shares) * trials])
        if (wrong := _is_no_count(counts).any(axis=0)).any():
            row = wrong.argmax()
            raise DataError(
                f"With weights, a {reader.family} response is the share of that many trials, but "
                f"{shares[row]:.10g} of {trials[row]:g} in {reader.table.place(row)} is no whole "
                "number of them. Give the share in full, or write cbind(successes, failures)."
            )
        note = f"The weights are trials, of which {success} is the share of successes."
        reader.notes.append(note)
        return Response(np.round(counts[0]), trials=np.round(trials))


class Ordered(ResponseType):
    """Labels, numbered from 0. A fit starts from the share of the lowest."""

    is_categorical = is_ordered = True

    def values(self, reader: ResponseReader) -> np.ndarray:
        response, table, state = reader.formula.response, reader.table, reader.state
        if response.text not in state:
            _require_order(response, table, variables.learn_levels(response, table, state))
        reader.notes.append(f"The order is {' < '.join(state[response.text]['levels'])}.")
        return variables.codes(response, table, state).astype(float)

    def mean_parts(self, response: Response) -> np.ndarray:
        return super().mean_parts(response._replace(values=response.values == 0))

    def centre(self, link: str, mean: float) -> float:
        return -super().centre(link, mean)


def _require_order(response: Expression, table: Table, levels: list[str]) -> None:
    *outer, inner = variables.layers(response)
    name = inner.columns[0] if isinstance(inner.node, ast.Name) else None
    is_declared = any("levels" in variables.options(each) for each in outer)
    is_declared |= name is not None and table.declares_order(name)
    if len(levels) > 2 and variables.is_factor(inner, table) and not is_declared:
        raise DataError(
            f"The labels of {response.text} have no order. Give it, as in "
            f"C({quoted(name) if name else inner.text}, levels={levels[:3]})."
        )
    if len(levels) > _MAX_LEVELS:
        raise DataError(
            f"An ordinal response has at most {_MAX_LEVELS} values, but {response.text} "
            f"has {len(levels)}."
        )


BY_SUPPORT: dict[str, ResponseType] = {
    "real": Continuous("a number"),
    "positive": Continuous("above 0", lower=0),
    "unit": Continuous("strictly between 0 and 1", lower=0, upper=1, is_measurement=False),
    "binary": Binary(),
    "trials": Trials(),
    "count": Count(),
    "ordered": Ordered(),
}
