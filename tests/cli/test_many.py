import io

import numpy as np
import pandas as pd
import pytest

import platewise as pw
from platewise.cli import cache
from platewise.cli.main import app

FORMULA = "~ x + (1 | g)"

_rng = np.random.default_rng(1)
DATA = pd.DataFrame({"x": _rng.normal(size=300), "g": np.arange(300) % 20})
DATA.insert(0, "sample", [f"s{j}" for j in range(300)])
GENES = pd.DataFrame(
    {f"gene{j}": _rng.normal(DATA.x + _rng.normal(size=20)[DATA.g]).round(2) for j in range(3)}
)
GENES.iloc[7, 1] = np.nan


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "enable", lambda: None)
    DATA.to_csv("design.csv", index=False)

    def command(*arguments):
        app(["fit-many", *arguments, "--formula", FORMULA, "--ml"], standalone_mode=False)
        return capfd.readouterr()

    return command


@pytest.fixture(scope="module")
def expected():
    return pw.fit_many(FORMULA, DATA, responses=GENES, ml=True).reset_index()


def assert_same(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_frame_type=False, atol=1e-6)


def read(printed):
    return pd.read_csv(io.StringIO(printed.out), keep_default_na=False)


def test_columns_of_the_table_give_the_librarys_answer(run, expected):
    DATA.join(GENES).to_csv("all.csv", index=False)
    printed = run("all.csv", "--response", "gene*")
    assert_same(read(printed), expected)
    assert printed.err == "Verdicts: 3 ok.\n"


def test_a_second_table_has_its_own_conventions_and_may_have_a_key(run, expected):
    GENES.assign(SAMPLE=DATA["sample"]).to_csv("genes.csv", index=False, sep=";", decimal=",")
    run("design.csv", "--responses", "genes.csv", "--out", "fits.parquet")
    assert_same(pd.read_parquet("fits.parquet"), expected)


def test_an_array_is_a_table_of_numbered_responses(run, expected):
    np.save("genes.npy", GENES)
    found = read(run("design.csv", "--responses", "genes.npy"))
    assert_same(found, expected.assign(response=np.repeat([0, 1, 2], 4)))


def test_rows_in_another_order_are_refused(run):
    DATA[["sample"]].join(GENES).sort_values("sample").to_csv("genes.csv", index=False)
    with pytest.raises(pw.DataError, match="row 3, 'sample' is 's10' in the responses but 's2'"):
        run("design.csv", "--responses", "genes.csv")


def test_numbers_that_both_tables_have_must_agree_and_are_still_fitted(run):
    DATA.join(GENES[["gene1"]]).to_csv("some.csv", index=False)
    GENES.to_csv("genes.csv", index=False)
    assert run("some.csv", "--responses", "genes.csv").err == "Verdicts: 3 ok.\n"
    GENES[::-1].to_csv("genes.csv", index=False)
    with pytest.raises(pw.DataError, match="row 1, 'gene1' is"):
        run("some.csv", "--responses", "genes.csv")


def test_a_name_cannot_run_in_a_spreadsheet(run):
    GENES.assign(gene2=1).set_axis(["=1+1", "a,b", "@\x1bc"], axis=1).to_csv("genes.csv")
    printed = run("design.csv", "--responses", "genes.csv")
    assert read(printed)["response"].unique().tolist() == ["'=1+1", "a,b", "'@ c"]
    assert "\x1b" not in printed.out
    assert printed.err == "Verdicts: 2 ok, 1 failed.\n"


@pytest.mark.parametrize("both", [(), ("--response", "x", "--responses", "design.csv")])
def test_the_responses_are_given_in_one_way(run, both):
    with pytest.raises(pw.ModelError, match="either"):
        run("design.csv", *both)
