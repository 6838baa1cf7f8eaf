"""The state of a process that belongs to whoever calls the library."""

import gc
import logging
import os
import random
import signal
import sys
import warnings

import jax
import matplotlib
import numpy as np
import pandas as pd
import threadpoolctl
from matplotlib import _pylab_helpers
from numpyro import primitives
from numpyro.distributions import Distribution


def snapshot():
    """Return every setting by name, in a form that can be compared."""
    found = {f"jax {name}": repr(value) for name, value in jax.config.values.items()}
    found |= {f"environment {name}": value for name, value in os.environ.items()}
    # Reading the backend in the usual way would choose one.
    found |= {f"matplotlib {name}": repr(value) for name, value in dict.items(matplotlib.rcParams)}
    found |= {f"signal {each}": signal.getsignal(each) for each in signal.valid_signals()}
    found |= {pool["filepath"]: pool["num_threads"] for pool in threadpoolctl.threadpool_info()}
    _, words, *position = np.random.get_state()  # noqa: NPY002
    return found | {
        "numpy's generator": (words.tobytes(), *position),
        "python's generator": random.getstate(),
        "numpy's errors": np.geterr(),
        "numpy's printing": np.get_printoptions(),
        "pandas' display": repr(pd.options.display.d),
        "warnings": list(warnings.filters),
        "logging": (logging.root.level, list(logging.root.handlers)),
        "figures": list(_pylab_helpers.Gcf.figs),
        "numpyro": (Distribution._validate_args, list(primitives._PYRO_STACK)),
        "collector": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "interpreter": (os.getcwd(), sys.getrecursionlimit(), sys.excepthook, list(sys.path)),
    }


def changes(before):
    """Name what differs from a snapshot. A library that has been loaded since is no change."""
    after = snapshot()
    names = before.keys() | {name for name in after if name.startswith("environment")}
    return sorted(name for name in names if before.get(name) != after.get(name))
