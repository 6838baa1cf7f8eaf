"""Run as a program: try models that are too large, with memory and processor time capped.

It prints, for each, the refusal, the seconds that it took, and the most bytes that it added.
"""

import json
import resource
import time

import numpy as np

import platewise as pw

resource.setrlimit(resource.RLIMIT_DATA, (4 * 10**9,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

ROWS = np.arange(600)
NAMES = [f"x{j}" for j in range(40)]
TABLE = {name: np.sin(ROWS * (j + 1.0)) for j, name in enumerate(NAMES)}
TABLE |= {"y": ROWS % 5, "g": ROWS % 6, "id": ROWS, "id2": ROWS[::-1], "f": ROWS // 2}
LONG = {"y": np.arange(300_000) % 5, "id": np.arange(300_000), "f": np.arange(300_000) % 4000}
SUM, SWITCHES = " + ".join(NAMES), [f"I({name} > 0)" for name in NAMES]
COUNTS = {"family": "zero_inflated_negative_binomial"}

# The name of a case, a part of its refusal, a formula, and any options.
CASES = [
    ("length", "100,000", "y ~ " + "x0 + " * 10**6 + "1", {}),
    ("brackets", "50 deep", "y ~ " + "(" * 40_000 + "x0" + ")" * 40_000, {}),
    ("calls", "50 deep", "y ~ " + "exp(" * 9000 + "x0" + ")" * 9000, {}),
    ("signs", "250 operations", "y ~ I(" + "-" * 90_000 + "x0)", {}),
    ("arithmetic", "250 operations", "y ~ I(" + "x0 + " * 15_000 + "1)", {}),
    ("tower", "is inf", "y ~ I(x0 + 9**9**9)", {}),
    ("digits", "too large", "y ~ I(x0 + 0x" + "f" * 90_000 + ")", {}),
    ("power", "too many terms", f"y ~ ({SUM}) ** 9", {}),
    ("huge power", "too many terms", f"y ~ ({SUM}) ** {'9' * 9000}", {}),
    ("product", "too many terms", "y ~ " + " * ".join(NAMES), {}),
    ("repeats", "too many terms", "y ~ " + " : ".join([f"({'+'.join(NAMES[:11])})**11"] * 99), {}),
    ("many factors", "5,000 columns", "y ~ " + ":".join(SWITCHES), {}),
    ("no margins", "more than 8 factors", "y ~ " + ":".join(SWITCHES[:12]), {}),
    ("two ids", "spans 360,000", "y ~ C(id):C(id2)", {}),
    ("one id", "spans 300,000", "y ~ C(id)", {"data": LONG}),
    ("many ids", "5,000 columns", "y ~ " + "+".join(f"C(id + {j})" for j in range(4000)), {}),
    ("spline", "df from 3 to 100", "y ~ bs(x0, df=1000000000)", {}),
    ("splines", "5,000 columns", "y ~ bs(x0, 100):ns(x1, 100)", {}),
    ("polynomial", "degree from 1 to 20", "y ~ poly(x0, 1000000000)", {}),
    ("effects", "more than 64 effects", "y ~ (C(f) | g)", {}),
    ("separate effects", "more than 64 effects", "y ~ (C(f) || g)", {}),
    ("effects in all", "limit is 128", "y ~ " + "+".join(f"({SUM} | {x})" for x in NAMES[:4]), {}),
    ("nests", "128 group terms", "y ~ (1 | " + "g/" * 40_000 + "f)", {}),
    ("memory", "at least 28.8 GB", "y ~ C(f)", {"data": LONG}),
    ("dispersion", "too many terms", "y ~ 1", {"dispersion": f"~ ({SUM}) ** 9"}),
    ("long dispersion", "100,000", "y ~ 1", {"dispersion": "~" + " " * 10**6 + "x0"}),
    ("zero_inflation", "5,000 columns", "y ~ 1", COUNTS | {"zero_inflation": "~ C(id):C(id2)"}),
    ("long prior", "1,000 characters", "y ~ x0", {"priors": {"x0": "N" * 10**7}}),
    ("narrow prior", "from 1e-100", "y ~ x0", {"priors": {"x0": "Normal(0, 1e-300)"}}),
]


def attempt(text, options):
    started, peak = time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    try:
        refusal = repr(pw.fit(text, **{"data": TABLE} | options))
    except pw.PlatewiseError as error:
        refusal = str(error)
    added = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak)
    return {"refusal": refusal, "seconds": time.process_time() - started, "bytes": added}


# This pays for the imports.
attempt("y ~ x0", {"priors": {"x0": ""}})
print(json.dumps({name: attempt(*case) | {"wanted": wanted} for name, wanted, *case in CASES}))
