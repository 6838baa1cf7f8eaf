"""The summary of a deep fit, and the checks behind its verdict."""

import dataclasses
import textwrap
import time
from typing import Any

import numpy as np

from platewise.deep.decoder import Decoder
from platewise.deep.postfit.evaluation import standard_error
from platewise.deep.postfit.spectrum import Spectrum
from platewise.deep.train import held_out
from platewise.deep.train.recipe import DeepTraining, Task
from platewise.inference.verdict import Problem, Verdict, graded, verdict
from platewise.report.summary import json_ready
from platewise.report.text import one_line

_MIN_STEPS = 100
_SMALLER_STEPS = "Lower the learning rate, or let the step size adapt."


@dataclasses.dataclass(frozen=True, repr=False)
class DeepSummary:
    """What was fitted, how training went, and the verdict. `to_dict` is what `--json` prints.

    Attributes:
        used: The latent directions in use.
        held_out: The number of examples held out, their mean log-likelihood and its error, the
            same for independent columns, the epoch kept, and each check's epoch and value.
        diagnostics: The share of moves accepted late in training, and counts of failures.
    """

    model: dict[str, Any]
    method: str
    examples: int
    shape: list[int]
    epochs: float
    seconds: float
    used: int
    held_out: dict[str, Any] | None
    diagnostics: dict[str, float]
    problems: list[Problem]

    @property
    def verdict(self) -> Verdict:
        return verdict(self.problems)

    def to_dict(self) -> dict[str, Any]:
        return json_ready({**vars(self), "verdict": self.verdict})

    def __repr__(self) -> str:
        model, checks = self.model, self.held_out
        hidden = "a module" if model["hidden"] is None else f"hidden layers {model['hidden']}"
        lines = [
            f"Model:    {model['latent']} latents, {hidden}, {model['likelihood']}",
            f"Data:     {self.examples:,} examples of shape {tuple(self.shape)}",
            f"Fit:      {self.method}, {self.epochs:.4g} epochs in {self.seconds:.0f} s",
            f"Spectrum: {self.used} of {model['latent']} directions used",
        ]
        if checks is not None:
            lines.append(
                f"Held out: {checks['examples']} examples, log-likelihood "
                f"{checks['log_likelihood']:.2f} ± {checks['standard_error']:.2f}, against "
                f"{checks['independent']:.2f} for independent columns"
            )
            if checks["epoch"] < self.epochs:
                lines.append(f"Note: It then overfitted, so this is epoch {checks['epoch']:.4g}.")
        if count := self.diagnostics["divergent"]:
            visits = self.diagnostics["visits"]
            lines.append(f"Note: {count:,.0f} of {visits:,.0f} visits had a move that diverged.")
        if count := self.diagnostics["skipped"]:
            lines.append(f"Note: {count:,.0f} visits had no finite gradient, and were left out.")
        lines.append(f"Verdict: {self.verdict}")
        lines += [f"  {problem.cause} {problem.next_step}" for problem in self.problems]
        return "\n".join(textwrap.fill(one_line(x), 100, subsequent_indent="  ") for x in lines)


def of(
    task: Task, method: str, run: DeepTraining, decoder: Decoder, spectrum: Spectrum
) -> DeepSummary:
    """Sum up a finished run, whose chosen decoder this is."""
    spec, total = task.spec, run.total
    late = run.late if run.late.visits else total
    acceptance, skipped = late.acceptance, float(late.skipped / late.visits)
    cause = f"Only {acceptance:.0%} of the chains' moves were accepted."
    problems = graded(1 - acceptance, 0.7, 0.95, cause, _SMALLER_STEPS)
    cause = f"In {skipped:.0%} of the later steps, the gradient was not finite."
    problems += graded(skipped, 0.01, 0.2, cause, _SMALLER_STEPS)
    # Under a deadline, compiling the method can take all the time that the KL warm-up left.
    steps = max(run.estimator.step - run.estimator.head_start, 0)
    by_method = steps - (run.warm_up_end or 0)
    if steps < _MIN_STEPS or by_method < _MIN_STEPS / 2:
        cause = f"The method took only {by_method} steps, too few to settle."
        problems.append(Problem("caution", cause, "Train for longer, or in smaller batches."))
    checks, unfit = _held_out(task, run, decoder)
    return DeepSummary(
        model=spec.settings() | ({} if spec.decoder is None else {"hidden": None}),
        method=method,
        examples=len(task.data.x),
        shape=list(task.scaling.form.shape),
        epochs=run.estimator.epochs_by(run.estimator.step),
        seconds=time.monotonic() - run.started,
        used=spectrum.used,
        held_out=checks,
        diagnostics={
            "acceptance": acceptance,
            "visits": float(total.visits),
            "divergent": float(total.divergent),
            "skipped": float(total.skipped),
        },
        problems=problems + unfit,
    )


def _held_out(
    task: Task, run: DeepTraining, decoder: Decoder
) -> tuple[dict[str, Any] | None, list[Problem]]:
    checks, epochs_by = run.held_out, run.estimator.epochs_by
    if checks is None:
        few = len(task.rows) < held_out.MIN_EXAMPLES
        step = f"The check needs {held_out.MIN_EXAMPLES} examples." if few else "Evaluate it."
        cause = "No examples were held out, so the fit may have overfitted."
        return None, [Problem("caution", cause, step)]
    kept_step, _, values = checks.kept(decoder.theta)
    independent, volume = decoder.independent(checks.data), task.scaling.log_volume(checks.data)
    problems = []
    if not held_out.is_clearly_below(independent, values):
        worse = held_out.is_clearly_below(values, independent) or not np.isfinite(values).all()
        cause = "On held-out examples, the model does no better than independent columns."
        step = "Train for longer, use a smaller model if it overfitted, or change the likelihood."
        problems.append(Problem("unreliable" if worse else "caution", cause, step))
    return {
        "examples": len(values),
        "log_likelihood": float(np.mean(values - volume)),
        "standard_error": standard_error(values - volume),
        "independent": float(np.mean(independent - volume)),
        "epoch": epochs_by(kept_step),
        "history": [[epochs_by(step), x - float(volume.mean())] for step, x in checks.history],
    }, problems
