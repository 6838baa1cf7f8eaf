"""Every format and container gives the table that was put into it."""

import io
import sys
import uuid
import zipfile
from compression import bz2, gzip, lzma, zstd

import numpy as np
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pyarrow import parquet

import platewise as pw
from platewise.io import batches
from platewise.io.tables import table_file
from platewise.io.tables.table import Table
from platewise.mixed.formula import parser, variables

FRAME = pd.DataFrame({"x": [1.5, -2.25, 30], "g": ["007", "7", "Zoë"]})
TEXT = FRAME.to_csv(index=False).encode()


def zipped(path, names=("folder/t.csv", "__MACOSX/._t.csv")):
    with zipfile.ZipFile(path, "w") as archive:
        for name in names:
            archive.writestr(name, TEXT)


WRITERS = {
    "T.CSV.GZ": lambda path: path.write_bytes(gzip.compress(TEXT)),
    "t.csv.bz2": lambda path: path.write_bytes(bz2.compress(TEXT)),
    "t.csv.xz": lambda path: path.write_bytes(lzma.compress(TEXT)),
    "t.csv.zst": lambda path: path.write_bytes(zstd.compress(TEXT)),
    "t.zip": zipped,
    "t.feather": FRAME.to_feather,
    "t.dta": lambda path: FRAME.to_stata(path, version=118),
    "t.sav": lambda path: pyreadstat.write_sav(FRAME, path),
    "t.xpt": lambda path: pyreadstat.write_xport(FRAME.rename(columns=str.upper), path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_a_format_is_read_and_refused_when_it_is_cut_short(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    table = Table.read(path, "x g")
    assert table.numbers("x").tolist() == list(FRAME.x)
    assert table.labels("g").levels == list(FRAME.g)
    path.write_bytes(path.read_bytes()[:30])
    with pytest.raises(pw.FileError, match=f"Cannot read .*{name}"):
        Table.read(path, "x g")


def test_an_archive_of_several_tables_is_refused(tmp_path):
    zipped(tmp_path / "t.zip", ["a.csv", "b.csv"])
    with pytest.raises(pw.FileError, match=r"one file, but holds \['a\.csv', 'b\.csv'\]"):
        Table.read(tmp_path / "t.zip", "x")


def test_standard_input_can_be_read_twice(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(TEXT)))
    table_file._standard_input.cache_clear()
    assert [len(Table.read("-", "x")) for _ in range(2)] == [3, 3]


def test_codes_are_a_factor_only_if_all_have_labels(tmp_path):
    frame = pd.DataFrame({"dose": [2, 1, np.nan], "mood": [1, 3, 5]})
    labels = {"dose": {1: "low", 2: "high"}, "mood": {1: "sad", 5: "glad"}}
    pyreadstat.write_sav(frame, tmp_path / "t.sav", variable_value_labels=labels)
    table = Table.read(tmp_path / "t.sav", "dose mood")
    assert table.missing("dose").tolist() == [False, False, True]
    assert table.where(~table.missing("dose")).labels("dose").levels == ["low", "high"]
    assert table.numbers("mood").tolist() == [1, 3, 5]


def test_names_match_in_another_case_where_only_one_can_be_meant(tmp_path):
    frame = pd.DataFrame({"AGE": [1], "Dose": [2], "DOSE": [3], "c": [4]})
    frame.to_parquet(tmp_path / "t.parquet")
    frame.to_csv(tmp_path / "t.csv")
    for data in frame, pa.table(frame), tmp_path / "t.parquet", tmp_path / "t.csv":
        table = Table.read(data, "age ~ dose + DOSE + C(c)")
        assert [table.numbers(name)[0] for name in ("age", "DOSE", "c")] == [1, 3, 4]
        with pytest.raises(pw.DataError, match="'dose', which is not in the data"):
            table.numbers("dose")


def test_series_with_different_indexes_are_never_paired_by_position():
    x = pd.Series([1, 2, 3])
    for other in x[::-1], x.set_axis([3, 4, 5]), x[::-1].to_dict():
        with pytest.raises(pw.DataError, match="'x' and 'y' have different indexes"):
            Table.read({"x": x, "y": other}, "y ~ x")
    assert Table.read({"x": x, "y": x.to_dict()}, "y ~ x").numbers("y").tolist() == [1, 2, 3]


def test_partition_keys_are_read_as_they_are_written(tmp_path):
    for key in "01", "1", "10", "2":
        (tmp_path / f"g={key}").mkdir()
        FRAME[["x"]].to_parquet(tmp_path / f"g={key}" / "part.parquet")
    table = Table.read(tmp_path, "x g")
    assert table.labels("g").levels == ["01", "1", "2", "10"]
    assert not table.is_factor("g")
    assert table.numbers("g")[::3].tolist() == [1, 1, 10, 2]


def test_a_categorical_of_numbers_stays_a_factor_through_parquet(tmp_path, monkeypatch):
    path = tmp_path / "t.parquet"
    pd.DataFrame({"f": pd.Categorical([30, 10, 30, 2])}).to_parquet(path, row_group_size=2)
    monkeypatch.setattr(batches, "MAX_WHOLE_ROWS", 1)
    monkeypatch.setattr(batches, "ROWS", 2)
    [variable] = parser.parse("y ~ f").variables
    for table in Table.read(path, "f"), batches.sample_of(batches.read(path, "f")):
        assert table.is_factor("f")
        assert variables.learn_levels(variable, table, {}) == ["2", "10", "30"]


def test_uuids_and_half_floats_are_labels(tmp_path):
    ids = [uuid.UUID(int=2), uuid.UUID(int=1)]
    columns = {"g": pa.array([x.bytes for x in ids], pa.uuid()), "f": np.float16([2.5, 0.1])}
    parquet.write_table(pa.table(columns), tmp_path / "t.parquet")
    for data in tmp_path / "t.parquet", columns | {"g": ids}:
        table = Table.read(data, "f g")
        assert table.labels("g").levels == sorted(map(str, ids))
        assert table.labels("f").levels == ["0.1", "2.5"]


@pytest.mark.parametrize(("kind", "bits"), [(np.float64, 53), (np.float32, 24), (np.float16, 11)])
def test_float_ids_too_large_to_be_exact_are_refused(kind, bits):
    def labels(largest):
        return Table.read({"g": np.array([1, largest], kind)}, "g").labels("g")

    assert len(labels(2**bits - 1).levels) == 2
    with pytest.raises(pw.DataError, match="row 2, a long id"):
        labels(2**bits + 1)
