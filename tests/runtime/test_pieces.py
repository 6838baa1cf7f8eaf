"""A table that is read in batches, and fitted in pieces, is the same model as one held whole."""

import gc

import examples
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import platewise as pw
from platewise.integrate.grouped.marginal import Marginal
from platewise.io import batches
from platewise.io.archive import checkpoints
from platewise.io.moments import Moments
from platewise.mixed.formula import design, parser, variables
from platewise.runtime import spill

FORMULA = "y ~ scale(x) + poly(w, 2) + f + offset(center(w)) + (1 | g)"
SMALL = 0.0012


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    frame = examples.simulate("gaussian", rng.geometric(1 / 4, 150)).sample(frac=1, random_state=0)
    frame = frame.assign(w=rng.normal(1e4, 1, len(frame)), g="id" + frame.g.astype(str))
    frame = frame.sort_values("f", ascending=False, ignore_index=True)
    frame.loc[:110, "x"] = np.nan
    frame.loc[::7, "g"] += " "
    return frame


@pytest.fixture(scope="module")
def folder(table, tmp_path_factory):
    path = tmp_path_factory.mktemp("parts")
    for number, rows in enumerate(np.array_split(table.index, 3)):
        table.loc[rows].to_parquet(path / f"{number}.parquet", row_group_size=50, index=False)
    (path / "_SUCCESS").touch()
    return path


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(batches, "MAX_WHOLE_ROWS", 0)
    monkeypatch.setattr(batches, "ROWS", 64)


@pytest.fixture(scope="module")
def whole(table):
    return pw.fit(FORMULA, table, dispersion="~ f", ml=True)


def in_pieces(folder, **options):
    return pw.fit(FORMULA, folder, dispersion="~ f", ml=True, memory=SMALL, **options)


def test_pieces_give_the_exact_fit_and_the_same_answers(table, folder, whole, tmp_path):
    fit = in_pieces(folder)
    ours, theirs = fit.summary(), whole.summary()
    assert (ours.rows, ours.groups, ours.notes) == (theirs.rows, theirs.groups, theirs.notes)
    assert ours.value == pytest.approx(theirs.value, abs=1e-6)
    assert list(ours.parameters) == list(theirs.parameters)
    np.testing.assert_allclose(*([*x.parameters.values()] for x in (ours, theirs)), atol=1e-3)
    effects = [each.group_effects().set_index("g").estimate for each in (fit, whole)]
    assert list(effects[0].index) != list(effects[1].index)
    np.testing.assert_allclose(effects[0].sort_index(), effects[1], atol=0.02)

    fit.save(tmp_path / "fit.pw")
    loaded = pw.load(tmp_path / "fit.pw")
    assert len(list(loaded.predict_batches(folder))) > 5
    pd.testing.assert_frame_equal(loaded.predict(folder), fit.predict(table))
    assert len(loaded.fitted.training_rows(table).table) == ours.rows


def test_a_stopped_fit_carries_on_to_the_same_answer(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints.Checkpoint, "is_due", True)
    path, visits, visit = tmp_path / "run", [], Marginal.visit

    def counted(self, thetas, *rest, **options):
        visits.append(len(thetas))
        if sum(visits) > most:
            raise KeyboardInterrupt
        return visit(self, thetas, *rest, **options)

    monkeypatch.setattr(Marginal, "visit", counted)
    most = np.inf
    straight, total = in_pieces(folder).summary(), sum(visits)
    visits[:], most = [], 0.8 * total
    with pytest.raises(KeyboardInterrupt):
        in_pieces(folder, checkpoint=path)
    with pytest.raises(pw.FileError, match="not a checkpoint of a run with these data"):
        in_pieces(folder, checkpoint=path, seed=1)
    visits[:], most = [], np.inf
    assert in_pieces(folder, checkpoint=path).summary().to_dict() == straight.to_dict()
    assert sum(visits) < 0.6 * total


def test_a_bad_cell_is_named_by_its_row_in_the_whole_table(table, tmp_path):
    table.assign(x=table.x.mask(table.index == 400, np.inf)).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(pw.DataError, match="'x' is inf in row 401"):
        pw.fit("y ~ x + (1 | g)", tmp_path / "t.parquet", memory=SMALL)


def test_levels_knots_and_nested_labels_come_from_every_batch(table, tmp_path, monkeypatch):
    monkeypatch.setattr(variables, "_THINNING", 3)
    table = table.assign(f=pd.Categorical(table.f, ["b", "unused", "c", "a"]))
    table.to_parquet(tmp_path / "t.parquet", row_group_size=100)
    ours, theirs = (
        pw.fit(
            "y ~ f + ns(w, 2) + (1 | g:f)", data, prior_only=True, memory=memory
        ).fitted.predictor
        for data, memory in ((tmp_path / "t.parquet", SMALL), (table, None))
    )
    assert ours.state["f"]["levels"] == theirs.state["f"]["levels"] == ["b", "c", "a"]
    knots = [each.state["ns(w, 2)"]["knots"] for each in (ours, theirs)]
    assert knots[0][::2] == knots[1][::2]
    assert np.mean(table.w < knots[0][1]) == pytest.approx(0.5, abs=3 / batches.ROWS)
    labels = [sorted(zip(*each.groupings[0].labels(), strict=True)) for each in (ours, theirs)]
    assert labels[0] == labels[1]


def test_a_later_batch_can_show_that_text_is_numbers(table, tmp_path):
    table.assign(week=(table.index // 20).astype(str)).to_parquet(tmp_path / "t.parquet")
    fit = pw.fit("y ~ week + (1 | g)", tmp_path / "t.parquet", prior_only=True)
    assert list(fit.summary().parameters)[:3] == ["Intercept", "week", "sd(Intercept|g)"]


def test_categorical_ids_and_a_rare_ordered_level_survive_the_pieces(table):
    y = np.select([table.index == 300, table.y > 0], [2, 3], 1)
    table = table.assign(y=y, g=pd.Categorical(table.g))
    fit = pw.fit("y ~ f + (1 | g)", table, family="ordinal", prior_only=True, memory=SMALL / 4)
    assert fit.summary().groups == {"g": table.g.nunique()}
    assert fit.predict().attrs["rows_in_unseen_groups"] == 0


def test_a_folders_files_may_differ_in_type_and_name_a_column(tmp_path):
    for site, x in (("a", [1, 2]), ("b", [0.5, None])):
        (tmp_path / f"site={site}").mkdir()
        pd.DataFrame({"x": x}).to_parquet(tmp_path / f"site={site}" / "part.parquet")
    [table] = batches.read(tmp_path, "x site").each()
    assert table.source.columns["x"].to_pylist() == [1, 2, 0.5, None]
    assert table.labels("site").levels == ["a", "b"]


@pytest.mark.parametrize("options", [{"method": "elbo"}, {"reml": True}])
def test_a_fit_that_needs_every_row_refuses_a_budget(table, options):
    with pytest.raises(pw.ModelError, match="memory is for a DeepLatent model, or a formula"):
        pw.fit("y ~ x + (1 | g)", table, memory=1, **options)


def test_no_room_on_disk_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(spill.tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(pw.FileError, match="Set TMPDIR"):
        spill.empty((10, 10), 1e-9)


@pytest.mark.parametrize("seed", range(4))
def test_moments_of_pieces_are_those_of_the_whole(seed):
    rng = np.random.default_rng(seed)
    x = np.c_[np.full(200, 0.1), rng.normal(1e8, 1, 200), rng.lognormal(size=200)]
    joined = Moments.joined(map(Moments.of, np.split(x, np.unique(rng.integers(1, 200, 5)))))
    assert (joined.num_rows, joined.mean[0], joined.sd[0]) == (200, 0.1, 0)
    np.testing.assert_allclose(joined.mean, x.mean(axis=0), rtol=1e-14)
    np.testing.assert_allclose(joined.covariance, np.cov(x.T, ddof=0), atol=1e-7)


def test_a_pieces_columns_do_not_wait_for_the_garbage_collector():
    parsed = parser.parse("y ~ x + (1 + x | g)")
    x = np.random.default_rng(0).normal(size=100_000).astype(np.float32)
    gc.collect()
    before = pa.total_allocated_bytes()
    design.matrices(parsed, parsed.read({"x": x}), {})
    assert pa.total_allocated_bytes() - before < x.nbytes
