"""Studies of speed and accuracy. `python -m benchmarks` lists them.

A study is a folder. Its `__init__.py` says what it measures, what it `TAKES` and what it `NEEDS`,
and its `study.py` has `main(parser)`. Those that time a process use whichever platewise Python
finds, so PYTHONPATH can point them at another checkout.
"""

import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]

# For `reference`. It cannot be `tests.reference`, since a peer installs a package named `tests`.
sys.path.append(str(ROOT / "tests"))
