"""Fits that pass between processes, and copies of them."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor

import pandas as pd
import pytest
import saved_fits

import platewise as pw


@pytest.mark.parametrize("path", sorted(saved_fits.STORED.glob("v3-*.pw")), ids=lambda x: x.stem)
def test_every_kind_of_fit_answers_alike_from_a_pickle(path):
    fit, kind = saved_fits.opened(path), saved_fits.kind_of(path)
    found = pickle.loads(pickle.dumps(fit))
    assert repr(found) == repr(fit)
    assert saved_fits.answer(kind, found) == saved_fits.answer(kind, fit)


def test_a_fit_keeps_its_rows_through_another_process(sleep_fit):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        returned = pool.submit(copy.copy, sleep_fit).result()
    pd.testing.assert_frame_equal(returned.residuals(), sleep_fit.residuals())


def test_a_pickled_fit_still_refuses_to_replace_its_input(tmp_path):
    pd.DataFrame({"y": saved_fits.Y}).to_csv(path := tmp_path / "rows.csv", index=False)
    fit = pickle.loads(pickle.dumps(pw.fit("y ~ 1", path, prior_only=True)))
    with pytest.raises(pw.FileError, match="is an input"):
        fit.save(path)


def test_a_copy_loses_nothing_and_a_pickle_says_what_it_lost(sleep_ml):
    copied = copy.deepcopy(sleep_ml)
    assert copied is not sleep_ml
    assert copied.fitted.profile is not None
    with pytest.raises(pw.ModelError, match="unpickled"):
        pickle.loads(pickle.dumps(sleep_ml)).with_profile()
