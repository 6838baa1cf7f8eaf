"""`python -m benchmarks` lists the studies, and `python -m benchmarks NAME [options]` runs one."""

import argparse
import importlib
import sys
from pathlib import Path

COMMAND = "python -m benchmarks"
NAMES = sorted(path.parent.name for path in Path(__file__).parent.glob("*/study.py"))


def listing() -> str:
    lines = [f"{COMMAND} NAME [options] runs a study, and NAME --help describes it.", ""]
    for name in NAMES:
        about = importlib.import_module(f"benchmarks.{name}")
        needs = f" Needs {about.NEEDS}." if about.NEEDS else ""
        lines.append(f"{name:<16} {about.__doc__} Takes {about.TAKES}.{needs}")
    return "\n".join([*lines, "", "The times are rough estimates for two cores."])


def main() -> None:
    name = sys.argv.pop(1) if sys.argv[1:] else "--help"
    if name in ("-h", "--help"):
        print(listing())
        return
    if name not in NAMES:
        sys.exit(f"There is no study {name!r}. Choose from {', '.join(NAMES)}.")
    study = importlib.import_module(f"benchmarks.{name}.study")
    parser = argparse.ArgumentParser(
        prog=f"{COMMAND} {name}",
        description=study.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    study.main(parser)


if __name__ == "__main__":
    main()
