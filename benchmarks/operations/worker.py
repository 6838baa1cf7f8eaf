"""What the study's Python processes share. It imports nothing slow."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from typing import Any

Job = Answer = dict[str, Any]
PREDICTORS = ["x1", "x2", "x3"]
# As platewise names them. An answer's `estimates` are compared with ours by name.
NAMES = ["Intercept", *PREDICTORS, "sd(Intercept|g)", "sd(Intercept|h)"]
# MCMC has a chain on each of two cores, and aims at the 400 effective draws that put a mean within
# 0.1 sd.
WARMUP, DRAWS, CHAINS = 300, 1000, 2


def named(values: Any) -> Answer:
    return {"estimates": dict(zip(NAMES, map(float, values), strict=False))}


def clocked(operation: Callable[[], Any]) -> Answer:
    """Return the seconds that the operation alone took, and its answer if it has one."""
    start = time.perf_counter()
    found = operation()
    return {"inside": time.perf_counter() - start} | (found if type(found) is dict else {})


def serve(run: Callable[[Job], Answer]) -> None:
    """Do the job in each argument, and print its answer as a line of JSON."""
    for argument in sys.argv[1:]:
        with contextlib.redirect_stdout(sys.stderr):
            answer = run(json.loads(argument))
        print(json.dumps(answer), flush=True)
