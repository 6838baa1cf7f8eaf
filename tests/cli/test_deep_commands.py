"""The commands run in this process, so that they share their compiled programs."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest

import platewise as pw
from platewise.cli import cache
from platewise.cli.main import app

FIT = "deep fit x.csv --latent 2 --hidden none --drop id --epochs 30 --out fit.pw --json"


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 1)) + 0.3 * rng.normal(size=(300, 3))
    # Fewer gaps would get a narrower batch, which is one more program to compile.
    x[:20, 0] = np.nan
    return pd.DataFrame(x, columns=["a", "b,c", "d"]).assign(id="text")


@pytest.fixture
def run(table, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "enable", lambda: None)
    table.to_csv("x.csv", index=False)

    def command(line):
        app(line.split(), standalone_mode=False)
        sys.stdout.flush()
        return capsys.readouterr().out

    return command


def test_each_command_gives_what_python_does(run, table, tmp_path):
    summary = json.loads(run(FIT))
    assert (summary["verdict"], summary["epochs"]) == ("ok", 30)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fit.pw", "x.csv"]
    assert json.loads(run("summary fit.pw --json")) == summary

    fit = pw.load("fit.pw")
    found = json.loads(run("deep evaluate fit.pw x.csv --json --check --out each.csv"))
    values = fit.log_likelihood(table)
    assert found["log_likelihood"] == pytest.approx(values.mean())
    assert found["standard_error"] == pytest.approx(values.std(ddof=1) / np.sqrt(300))
    assert abs(found["bracket"]["gap"]) < 4 * found["bracket"]["error"]
    np.testing.assert_allclose(pd.read_csv("each.csv")["log_likelihood"], values)
    assert json.loads(run("deep spectrum fit.pw --json --out s.png")) == fit.spectrum().to_dict()
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")

    def printed(line):
        return pd.read_csv(io.StringIO(run(line)))

    np.testing.assert_allclose(printed("deep embed fit.pw x.csv"), fit.embed(table), rtol=1e-6)
    draws = printed("deep impute fit.pw x.csv --draws 2")
    assert list(draws) == ["draw", "a", "b,c", "d"]
    np.testing.assert_allclose(draws[draws["draw"] == 2].iloc[:, 1:], fit.impute(table, 2)[1])
    run("deep reconstruct fit.pw x.csv --components 0,1 --out r.npy")
    np.testing.assert_allclose(np.load("r.npy"), fit.reconstruct(table, [0, 1]))
    run("deep sample fit.pw -n 5 --out s.parquet")
    np.testing.assert_allclose(pd.read_parquet("s.parquet"), fit.sample(5))

    with pytest.raises(pw.FileError, match="is a deep model"):
        run("predict fit.pw x.csv")
    with pytest.raises(pw.FileError, match="is an input"):
        run("deep impute fit.pw x.csv --out x.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("deep fit x.csv --latent 2", "'id' has 'text' in row 1"),
        ("deep fit x.csv --latent 2 --hidden 8x8", "whole numbers such as"),
        ("deep fit x.csv --latent 2 --method vae --step-size 1", "no option --step-size"),
        ("deep fit x.csv --latent 2 --key train", "Only a .npz file"),
        ("deep fit x.csv --latent 2 --out x.csv", "is an input"),
        ("deep sample fit.pw --out s.txt", "must end in"),
    ],
)
def test_bad_input_is_named(run, line, message):
    with pytest.raises(pw.PlatewiseError, match=message):
        run(line)
