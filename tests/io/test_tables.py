import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import platewise as pw
from platewise.io import labels
from platewise.io.table import Table

CLEAN = "x,f,g\n1.5,b,007\n-2.25,a,7\n30,b,#8\n"


@pytest.fixture
def read(tmp_path):
    def from_text(text, name="table.csv"):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return Table.read(tmp_path / name, "x X f g")

    return from_text


def column(values):
    return "x;g\n" + "".join(f"{value};a\n" for value in values)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ", "),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace("\n", "\n\n"),
        "Results of 2020\n" + CLEAN,
        "Results of 2020,,\n,,\n" + CLEAN,
        '"","x","f","g"\n"1","1.5","b","007"\n"2",-2.25,"a","7"\n"3",3e1,"b","#8"\n',
    ],
)
def test_a_file_as_people_save_it_reads_like_the_clean_one(read, text):
    table = read(text)
    assert not table.is_factor("x")
    assert table.numbers("x").tolist() == [1.5, -2.25, 30]
    assert table.is_factor("f")
    assert table.labels("f").codes.tolist() == [1, 0, 1]
    assert table.labels("g").levels == ["#8", "007", "7"]


def test_a_files_name_is_not_a_pattern(read):
    read("x,g\n1,a\n", "data1.csv")
    assert read("x,g\n2,a\n", "data[1].csv").numbers("x").tolist() == [2]


def test_names_that_differ_in_case_are_two_columns_and_equal_ones_are_refused(read):
    assert read("x,X\n1,2\n").numbers("X").tolist() == [2]
    with pytest.raises(pw.DataError, match="more than one column called 'x'"):
        read("x,x\n1,2\n").numbers("x")


def test_a_bare_na_is_missing_and_a_quoted_one_is_a_label(read):
    table = read('x,f\nNA,"NA"\n,NA\nNaN,\n1,""\n')
    assert table.missing("x").tolist() == [True, True, True, False]
    assert table.missing("f").tolist() == [False, True, True, True]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*range(30), "n/a"], "'n/a' in row 31"),
        ([0, 1, 1, 0, "yes"], "'yes' in row 5"),
        (["1,250", "2,500", "3"], "decimals or thousands"),
        (["1,5", "2.5"], "decimals or thousands"),
        (["5%", "7%"], "'5%' in row 1"),
        (["$1,200.50", "$3.00"], "row 1"),
        (["2020-01-01", "2020-01-02"], "row 1"),
        ([f"{i} kg" for i in range(300)], "300 different values"),
    ],
)
def test_spoilt_numbers_never_become_a_factor(read, values, message):
    table = read(column(values))
    with pytest.raises(pw.DataError, match=message):
        table.is_factor("x") or table.numbers("x")


def test_points_that_may_group_thousands_are_refused_beside_decimal_commas(read):
    with pytest.raises(pw.DataError, match="decimals or thousands"):
        read("x;f\n1.250;0,5\n2.500;1,75\n980;2\n").numbers("x")


def test_counts_with_an_open_top_band_are_a_factor(read):
    assert read(column([0, 1, 2, "3+", 1, 0])).is_factor("x")


@pytest.mark.parametrize("text", [b"x,g\n1,caf\xe9\n", "x,g\n1,a\n".encode("utf-16"), b""])
def test_a_file_that_is_not_utf8_text_is_refused(read, text):
    with pytest.raises(pw.PlatewiseError, match=r"UTF-8|empty"):
        read(text)


@pytest.mark.parametrize("row", [1, 30_000])
@pytest.mark.parametrize("line", ["1,a,extra\n", "1\n"])
def test_a_ragged_row_is_refused_by_its_number(read, row, line):
    with pytest.raises(pw.FileError, match=rf"(Row #|Line: ){row + 2}\b"):
        read("x,g\n" + "1,a\n" * row + line + "2,b\n" * 5).numbers("x")


WORDS, ORDER = ["lo", "hi", "lo"], ["none", "lo", "hi"]


@pytest.mark.parametrize(
    ("data", "levels"),
    [
        (pd.DataFrame({"f": pd.Series(WORDS, dtype=object)}), ["hi", "lo"]),
        (pd.DataFrame({"f": pd.Series(WORDS, dtype="string")}), ["hi", "lo"]),
        (pl.DataFrame({"f": WORDS}), ["hi", "lo"]),
        (pl.DataFrame({"f": pl.Series(WORDS, dtype=pl.Categorical)}), ["hi", "lo"]),
        (pa.table({"f": pa.array(WORDS).dictionary_encode()}), ["hi", "lo"]),
        ({"f": np.array(WORDS)}, ["hi", "lo"]),
        (pd.DataFrame({"f": pd.Categorical(WORDS, ORDER)}), ["lo", "hi"]),
        (pl.DataFrame({"f": pl.Series(WORDS, dtype=pl.Enum(ORDER))}), ["lo", "hi"]),
    ],
)
def test_text_is_the_same_factor_in_every_container(data, levels, tmp_path):
    sources = [data]
    if isinstance(data, pd.DataFrame | pl.DataFrame):
        (data.to_parquet if hasattr(data, "iloc") else data.write_parquet)(tmp_path / "t.parquet")
        sources.append(tmp_path / "t.parquet")
    for table in (Table.read(source, "f") for source in sources):
        found = table.labels("f")
        assert table.is_factor("f")
        assert found.levels == levels
        assert [found.levels[code] for code in found.codes] == WORDS


@pytest.mark.parametrize(
    ("known", "new", "expected"),
    [
        (["007", "8"], [7, 8, 9], [0, 1, -1]),
        ([7, 8], ["007", "8.0"], [0, 1]),
        ([7.0, 8.0], [8], [1]),
        (["007", "8"], ["7", "8.0"], [-1, 1]),
        (pd.to_datetime(["2020-01-02", "2020-01-03"]), ["2020-01-03"], [1]),
        (["2020-01-02", "2020-01-03"], pd.to_datetime(["2020-01-03"]), [1]),
        (pd.cut([5, 15], [0, 9, 20]), ["(9, 20]"], [1]),
        (pd.period_range("2020-01", periods=2, freq="M"), ["2020-02"], [1]),
        (["1.1", "1.10"], ["1.10"], [1]),
        ([2**60, 2**60 + 1], [str(2**60 + 1)], [1]),
    ],
)
def test_ids_match_across_types_but_text_only_as_written(known, new, expected):
    known, new = (Table.read({"g": each}, "g").labels("g") for each in (known, new))
    assert labels.match(new, known.levels, known_numeric=known.numeric).tolist() == expected


def test_an_accent_is_one_label_however_it_is_composed(read):
    assert read("x,f\n1,caf\u00e9\n2,cafe\u0301\n").labels("f").levels == ["caf\u00e9"]
