"""The `platewise deep` commands, and those of them that train a model."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

from platewise import api
from platewise.cli import deep_answers, fitting, options
from platewise.cli.commands import Group, Option
from platewise.cli.deep_answers import Covariates, Data, Key, integers, load, source_of
from platewise.cli.fitting import FitOptions
from platewise.cli.options import Json, given
from platewise.deep.spec import DeepLatent, method_of
from platewise.errors import ModelError
from platewise.inference import methods
from platewise.io import files
from platewise.io.datasets.demo import DIGITS
lazy from platewise.deep.result import DeepFit

app = Group("deep", help="Fit and use deep latent Gaussian models.")


def fit(
    data: Data,
    latent: Annotated[int, Option(help="The size of each example's z.")],
    hidden: Annotated[
        str, Option(help="The hidden layers' widths, or 'none' for a linear decoder.")
    ] = "256,256",
    likelihood: Annotated[
        str, Option(help="gaussian, bernoulli, poisson or negative_binomial.")
    ] = "gaussian",
    binarise: Annotated[
        bool,
        Option("--binarise", "--binarize", help="Cut cells at the middle of their range."),
    ] = False,
    noise: Annotated[
        str | None, Option(help="Gaussian noise: shared (images) or columns (tables).")
    ] = None,
    method: Annotated[str, Option(help="mcmc-em, vae, iwae or ais.")] = "mcmc-em",
    particles: Annotated[
        int | None, Option(help="Draws for iwae (default: 16), or steps for ais (8).")
    ] = None,
    minutes: Annotated[float | None, Option(help="Or a time to finish in.")] = None,
    batch_size: Annotated[int | None, Option(help="Examples in a minibatch.")] = None,
    held_out: Annotated[
        float | None, Option(help="The share of examples kept to check for overfitting.")
    ] = None,
    regularisation: Annotated[
        float | None, Option(help="A multiple of the usual weight decay. 0 turns it off.")
    ] = None,
    start: Annotated[
        Path | None, Option(metavar="FIT", help="Start from this fit's decoder.")
    ] = None,
    key: Key = None,
    drop: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Leave a column out. Repeatable.")
    ] = None,
    covariate: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Condition on a column. Repeatable.")
    ] = None,
    covariates: Covariates = None,
    *,
    shared: FitOptions,
) -> None:
    """Train a model. If a run with --out is stopped, the same command carries it on."""
    widths = () if hidden.strip().lower() in ("", "none") else integers("--hidden", hidden)
    model = DeepLatent(latent, widths, likelihood, binarise=binarise, noise=noise)  # type: ignore[arg-type]
    chosen = methods.with_options(method_of(method)[1], shared.tuning(particles=particles))
    if covariate and covariates is not None:
        raise ModelError("Give covariates as columns or as a file, not both.")
    out, inputs = shared.out, (data, start, covariates)
    checkpoint = out and files.expanded(f"{out}.checkpoint")

    def fitted(**others: Any) -> DeepFit:
        if checkpoint is not None and others["cluster"].leads:
            files.check_output(checkpoint, out, *inputs)
            if os.path.exists(checkpoint):
                print(f"Carrying on from {str(checkpoint)!r}.", file=sys.stderr)
        others |= given(minutes=minutes, batch_size=batch_size, regularisation=regularisation)
        others |= given(held_out=held_out, drop=drop, covariates=covariate or covariates)
        examples = source_of(data, key)
        return api.fit(model, examples, method=chosen, start=start and load(start), **others)

    fitting.run(fitted, shared, checkpoint, *inputs)


def demo(out: options.Out = None, as_json: Json = False) -> None:
    """Fit 1,797 small handwritten digits that come with the package."""
    print(
        "These are 8 x 8 images of handwritten digits. This is the same as running:\n\n"
        f'  platewise deep fit "{DIGITS}" \\\n    --latent 24 --hidden 128,128 --binarise '
        "--likelihood bernoulli\n\nAdd --method vae to compare a VAE on held-out digits.\n",
        file=sys.stderr,
    )
    shared = FitOptions(out=out, as_json=as_json)
    fit(DIGITS, 24, "128,128", "bernoulli", binarise=True, shared=shared)


options.add(app, fit, demo, *deep_answers.COMMANDS)
