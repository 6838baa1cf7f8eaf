"""Random formulas and priors, which must each give a result or one of the library's errors.

`python tests/fuzzing.py 100000` tries that many formulas, and a tenth as many priors.
"""

import collections
import random
import sys
import time
import warnings

import numpy as np

import platewise as pw
from platewise.io.pieces import Pieces
from platewise.io.tables.table import Table
from platewise.mixed import families
from platewise.mixed.build import distributions, pieces
from platewise.mixed.formula import admissible, design, parser
from platewise.mixed.predictor import OF_RESPONSE
from platewise.runtime.cluster import ALONE

_RNG = np.random.default_rng(0)
TABLE = {
    **{name: _RNG.normal(size=48) for name in ("y", "x", "a.b", "é b", "1")},
    "n": np.arange(48) % 5 + 1,
    "huge": _RNG.normal(size=48) * 1e200,
    "tiny": _RNG.normal(size=48) * 1e-200,
    "m": np.arange(48) % 7 < 3,
    "f": np.array(["a", "b", "c"] * 16),
    "g": np.arange(48) // 6,
    "h": np.arange(48) % 4,
}
_NUMERIC = ["x", "x", "n", "n", "a.b", "`é b`", "`1`", "`x`", "m", "huge", "tiny", "pi", "TRUE"]
_NUMBERS = ["0", "1", "2", "3", "0.5", "9", "1e308", "1e999", "1e-320", "True", "9" * 400, "0x1f"]
_LABELS = ["'a'", '"b"', "'z'", "''", r"'\d'", r"'\777'", r"r'\d'", r"b'\u'", "f'{x}'", "None", "2"]
_JUNK = [
    *"()[]{}`'\"\\+-*/:^|~.,=<>!%#@$&;_ 019eExfgj\n\t\0é²٣\ud800",
    "if ",
    "or",
    "lambda ",
    "**",
]


def _expression(rng, depth):
    def inner():
        return _expression(rng, depth - 1)

    match rng.randrange(6 if depth else 2):
        case 0 | 1:
            return rng.choice(_NUMERIC if rng.random() < 0.8 else _NUMBERS)
        case 2 | 3:
            operator = rng.choice([*"+-*/^>&", "**", "==", "%%"])
            return f"{inner()} {operator} {inner()}"
        case 4:
            return f"-({inner()})"
    call = rng.choice(["log", "np.exp", "sqrt", "abs", "I", "scale", "center", "mean", "sd"])
    others = [f"pmax({inner()}, {inner()})", f"ifelse({inner()}, {inner()}, {inner()})"]
    others += [f"ave({inner()}, {rng.choice(['g', 'f, C(h)', 'x > 0'])})", f"(!{inner()})"]
    others += [f"{name}({inner()}, {rng.choice(_NUMBERS)})" for name in ("log", "round", "scale")]
    others.append(f"({inner()} %in% {rng.choice(['1:3', 'c(1, 2)', *_LABELS])})")
    return f"{call}({inner()})" if rng.random() < 0.6 else rng.choice(others)


def _variable(rng):
    inner, label, size = _expression(rng, 2), rng.choice(_LABELS), rng.choice([*"012345", "20"])
    calls = [f"I({inner})", f"{{{inner}}}", f"scale({inner})", f"C({inner})", f"I(f == {label})"]
    calls += [f"{name}({inner}, {size})" for name in ("poly", "bs", "ns")]
    calls += [f"C(f, contr.treatment({label}))", f"C(f, levels=['c', 'b', 'a', {label}])"]
    calls += [f"relevel(factor({inner}), {label})", f"ifelse({inner}, {label}, f)"]
    return rng.choice([*_NUMERIC, *"fffhm", "C(h)", "C(f, contr.sum)", *calls])


def terms(rng, depth, variable=_variable):
    """Return a random sum of products."""

    def inner():
        return terms(rng, depth - 1, variable)

    match rng.randrange(7 if depth else 1):
        case 0 | 1:
            return variable(rng)
        case 2:
            return f"({inner()} + {inner()}) {rng.choice(['**', '^'])} {rng.choice('1223')}"
        case 3:
            return f"({inner()} {rng.choice(['+', '+', '-', '*', ':'])} {inner()})"
        case 4:
            return f"{inner()} {rng.choice('+-')} {rng.choice('01')}"
    return f"{inner()} {rng.choice('++-*:/')} {inner()}"


def _mutated(rng, text):
    while rng.random() < 0.3:
        at, other = rng.randrange(len(text) + 1), rng.randrange(len(text) + 1)
        added = rng.choice(["", text[other : other + 6], *rng.choices(_JUNK, k=4)])
        text = text[:at] + added + text[at + rng.randrange(3) :]
    return text


def random_formula(rng):
    """Return a formula's texts, by role."""
    pieces = [terms(rng, 2)]
    for grouping in rng.sample(["g", "h", "g:h", "f/g", "`g`"], rng.randrange(3)):
        effects = rng.choice(["1", terms(rng, 1)])
        pieces.append(f"({effects} {rng.choice(['|', '||'])} {grouping})")
    pieces += [f"offset({_expression(rng, 1)})" for _ in range(2) if rng.random() < 0.15]
    left = rng.choice([*"yyyyyy", _expression(rng, 2), _variable(rng)])
    texts = {"formula": f"{left} ~ {' + '.join(pieces)}"}
    if rng.random() < 0.15:
        texts["dispersion"] = f"~ {terms(rng, 1)}"
    return {role: _mutated(rng, text) for role, text in texts.items()}


def build(texts):
    """Go as far as a fit does before it compiles."""
    parsed, family = parser.parse(**texts), families.named("gaussian", None, inflated=False)
    parsed = parsed.for_columns(list(TABLE))
    training = design.training_rows(parsed, Pieces.of(Table.read(TABLE, " ".join(texts.values()))))
    state = design.learn_state(parsed, training.batches.first) | {OF_RESPONSE: {}}
    found = pieces.build(parsed, family, state, training, 1, ALONE)
    (matrices, outcome, *_), names = found.pieces.first, [each.name for each in found.groupings]
    assert len(matrices.mean.names) == admissible.count_columns(parsed.mean.fixed, state)
    assert np.isfinite(matrices.mean.values).all()
    return matrices, outcome, family, names


def random_prior(rng):
    """Return a prior's text and the link of its parameter."""
    name, fields = rng.choice(list(distributions._WRITTEN.items()))
    odd = ["-1", "0", "0", "1e-3", "1e9", "1e-99", "1e99", "1e-300", "1e300", "nan", "inf", "1_0"]
    numbers = ", ".join(rng.choice(odd if rng.random() < 0.4 else "123") for _ in fields)
    link = rng.choice(["correlation"] * 9 * (name == "LKJ") + ["identity", "log", "log", "logit"])
    return _mutated(rng, f"{name}({numbers})"), link


def read_prior(case):
    return str(distributions.read(case[0], "x", case[1]))


def run(make, attempt, count, seed=0):
    """Return how often each outcome came, the cases that went wrong, and the longest time."""
    rng, outcomes, faults, longest = random.Random(seed), collections.Counter(), [], 0.0
    for _ in range(count):
        case, started = make(rng), time.thread_time()
        # Python's parser turns a warning that is an error into a SyntaxError, which would hide it.
        with warnings.catch_warnings(record=True) as leaked:
            warnings.simplefilter("always")
            try:
                attempt(case)
                outcomes["accepted"] += 1
            except pw.PlatewiseError as error:
                outcomes[type(error).__name__] += 1
            except Exception as error:
                faults.append((case, error))
        faults += [(case, warning) for warning in leaked[:1]]
        longest = max(longest, time.thread_time() - started)
    return outcomes, faults, longest


if __name__ == "__main__":
    count = int(sys.argv[1])
    for arguments in (random_formula, build, count), (random_prior, read_prior, count // 10):
        outcomes, faults, longest = run(*arguments, seed=1)
        print(f"{dict(outcomes)}, {len(faults)} faults, at most {longest:.2f} s")
        for case, fault in faults[:20]:
            print(f"  {case!a}: {fault!a}")
