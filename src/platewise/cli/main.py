"""The `platewise` command."""

import gc
import io
import sys
import warnings
from pathlib import Path
from typing import Annotated, Any, get_args

import click

from platewise import api
from platewise.cli import answers, cache, deep, endings, fitting, formulas, many, options, outputs
from platewise.cli.commands import Group, Option
from platewise.cli.fitting import FitOptions
from platewise.cli.options import Data, Json, Out, Saved, given
from platewise.errors import ModelError, PlatewiseError
from platewise.inference import methods
from platewise.io.datasets.demo import PATH as DEMO_DATA
from platewise.report.text import printable
from platewise.runtime.settings import patient_collector
lazy from platewise.mixed.result import MixedFit

DEMO_FORMULA = "late ~ center(hour) + log(distance) + origin + (1 + center(hour) | date)"


@click.group(cls=Group)
@click.version_option(package_name="platewise", message="platewise %(version)s")
def app() -> None:
    """Fit mixed and deep latent models: MCMC's answer, faster than the biased methods."""


def demo(out: Out = None, as_json: Json = False) -> None:
    """Fit a small real table that comes with the package."""
    print(
        "Which flights from New York arrived late in 2013? Each day has its own level of delay,\n"
        "and its own rate at which delay builds up. This is the same as running:\n\n"
        f'  platewise fit "{DEMO_DATA}" --family bernoulli \\\n    --formula "{DEMO_FORMULA}"\n',
        file=sys.stderr,
    )
    fit(DEMO_DATA, DEMO_FORMULA, "bernoulli", shared=FitOptions(out=out, as_json=as_json))


def fit(
    data: Data,
    formula: Annotated[str, Option(help="For example 'y ~ x + (1 + x | group)'.")],
    family: formulas.Family = "gaussian",
    link: formulas.Link = None,
    dispersion: formulas.Dispersion = None,
    zero_inflation: formulas.ZeroInflation = None,
    weights: formulas.Weights = None,
    weight_type: formulas.WeightType = None,
    prior: formulas.Priors = None,
    prior_only: Annotated[bool, Option("--prior-only", help="Draw from the priors.")] = False,
    reml: formulas.Reml = False,
    profile: Annotated[
        bool, Option("--profile", help="Give a maximum's scales their profile limits.")
    ] = False,
    ml: formulas.Ml = False,
    method: Annotated[
        str | None,
        Option(help="elbo, local-iw, local-ais, global-iw, global-ais or mcmc-em."),
    ] = None,
    particles: Annotated[
        int | None, Option(help="The method's draws or annealing steps (default: 16).")
    ] = None,
    proposal: Annotated[
        str | None,
        Option(
            help=f"The method's (default: diagonal): {', '.join(get_args(methods.ProposalName))}."
        ),
    ] = None,
    covariance: Annotated[
        str | None,
        Option(help="Of the method's global Gaussian: full (default) or diagonal."),
    ] = None,
    steps: Annotated[int | None, Option(help="The method's gradient steps.")] = None,
    batch_size: Annotated[int | None, Option(help="Groups in a minibatch.")] = None,
    checkpoint: Annotated[
        Path | None,
        Option(metavar="FILE", help="Keep the run here, and carry on if it was stopped."),
    ] = None,
    *,
    shared: FitOptions,
) -> None:
    """Fit a mixed model to a table, and print its summary."""
    tuning = shared.tuning(
        particles=particles, proposal=proposal, covariance=covariance, steps=steps
    )
    chosen = methods.checked(_method(method, tuning), batch_size, ml=ml)
    priors = formulas.priors(prior)
    if profile and not (ml or reml):
        raise ModelError("--profile needs --ml or --reml.")

    def fitted(**others: Any) -> MixedFit:
        others |= given(family=family, link=link, weights=weights, weight_type=weight_type)
        others |= given(dispersion=dispersion, zero_inflation=zero_inflation)
        others |= given(priors=priors, prior_only=prior_only, ml=ml, reml=reml)
        result = api.fit(formula, data, method=chosen, batch_size=batch_size, **others)
        return result.with_profile() if profile else result

    fitting.run(fitted, shared, checkpoint, data, checkpoint)


def summary(saved: Saved, as_json: Json = False) -> None:
    """Print the summary of a saved fit."""
    outputs.show(api.saved_summary(saved), as_json)


options.add(app, demo, fit, many.fit_many, summary, *answers.COMMANDS)
app.add_command(deep.app)


def _method(name: str | None, tuning: dict[str, Any]) -> methods.AnyMethod | None:
    if name is None and tuning:
        option = next(iter(tuning)).replace("_", "-")
        raise ModelError(f"--{option} needs a --method. The default fit chooses its own effort.")
    return None if name is None else methods.with_options(methods.named(name)(), tuning)


def _complain(kind: str, message: object) -> None:
    print(f"{kind}: {printable(str(message))}", file=sys.stderr)


def _show_warning(message: object, *_: Any, **__: Any) -> None:
    if not cache.handles(str(message)):
        _complain("Warning", message)


def main() -> None:
    """Run the command. Bad input ends with a message and status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    endings.end_quietly_on_signals()
    warnings.showwarning = _show_warning
    try:
        with patient_collector():
            app(prog_name="platewise")
    except (PlatewiseError, OSError, MemoryError) as error:
        _complain("Error", error)
        sys.exit(2)
    finally:
        gc.freeze()
