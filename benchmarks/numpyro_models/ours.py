"""Fit a saved table, and print its verdict as JSON. Arguments: formula|numpyro NAME TABLE"""

import json
import sys

import numpy as np
import pandas as pd
from reference.numpyro_models import fit_once

if __name__ == "__main__":
    front_end, name, path = sys.argv[1:]
    print(json.dumps({"verdict": fit_once(front_end, name, pd.DataFrame(np.load(path))).verdict}))
