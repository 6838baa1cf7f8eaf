"""What `fit` does with its options, and with an exception from below."""

import inspect

import numpy as np
import pytest

import platewise as pw
from platewise import api
from platewise.cli.main import app
from platewise.mixed import fitting

FORMULA, DATA = "y ~ (1 | g)", {"y": [1, 2, 4], "g": [1, 1, 2]}
OPTIONS = [x for x in list(inspect.signature(pw.fit).parameters)[2:] if x != "covariates"]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *((name, object()) for name in OPTIONS),
        *((name, "False") for name in ("ml", "reml", "prior_only", "progress", "seed")),
        ("encoding", "base64"),
    ],
)
def test_an_option_of_the_wrong_type_is_refused_by_name_before_the_data_are_read(name, value):
    with pytest.raises(pw.ModelError, match=rf"\b{name}\b"):
        pw.fit(FORMULA, "absent.csv", **{name: value})


@pytest.fixture
def fit_with(monkeypatch):
    """Put a function of the progress callback in place of the numerical work."""

    def fit(work, **options):
        monkeypatch.setattr(fitting, "fit", lambda *_, executor, **__: work(executor.progress))
        return pw.fit(FORMULA, DATA, **options)

    return fit


def test_a_librarys_exception_becomes_ours(fit_with):
    with pytest.raises(pw.ModelError, match="LinAlgError: Singular matrix") as caught:
        fit_with(lambda _: np.linalg.inv(np.zeros((2, 2))))
    assert isinstance(caught.value.__cause__, np.linalg.LinAlgError)


@pytest.mark.parametrize("error", [ZeroDivisionError(), KeyboardInterrupt()])
def test_an_exception_from_the_users_callback_passes_unchanged(fit_with, error):
    def stop(*_):
        raise error

    with pytest.raises(type(error)) as caught:
        fit_with(lambda progress: progress("Sampling", 0, 1), progress=stop)
    assert caught.value is error


def test_progress_can_be_switched_on_or_off(sleepstudy, sleep_ml, capsys, monkeypatch):
    monkeypatch.setattr("platewise.report.progress._QUIET_SECONDS", -1)
    for progress in False, True:
        fit = api.fit(sleep_ml.summary().model["formula"], sleepstudy, ml=True, progress=progress)
        assert fit.verdict == "ok"
        assert bool(capsys.readouterr().err) == progress
        fit.predict(progress=progress)
        assert ("Predicting" in capsys.readouterr().err) == progress


@pytest.mark.parametrize("name", ["progress", "observation"])
def test_a_prediction_takes_no_word_for_a_flag(sleep_ml, name):
    with pytest.raises(pw.ModelError, match=f"{name} must be True"):
        sleep_ml.predict(**{name: "no"})


def test_every_command_that_reads_a_table_takes_an_encoding_and_a_sheet():
    top = app.commands
    options = [{x.name for x in y.params} for y in (top | top["deep"].commands).values()]
    options.append({x.name for x in top["fit"].params})
    readers = [names for names in options if names & {"data", "covariates"}]
    assert len(readers) >= 15
    assert all(names >= {"encoding", "sheet"} for names in readers)
