import logging

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import platewise as pw
from platewise.cli import outputs
from platewise.io import arrays
from platewise.io.tables import labels
from platewise.io.tables.table import Table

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
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("\n", "\r\n", 2),
        CLEAN.replace("\n", "\n \t \n"),
        CLEAN.replace("\n", "\n,\n"),
        CLEAN + ",,\n" * 150,
        CLEAN.replace("\n", ",,\n"),
        CLEAN.replace("007", "007,"),
        CLEAN.replace("g\n", "g,\n"),
        CLEAN.replace("-", "\u2212").replace("30", "\u00a030"),
        "sep=;\r\n" + CLEAN.replace(",", ";").replace(".", ",").replace("\n", "\r\n"),
        "Results, 2020, final, checked\n" + CLEAN.replace(",", ";"),
        'Exported,2020,\n"By,\nme",us,them\n\n' + CLEAN,
        "```csv\n" + CLEAN + "```\n",
        CLEAN.replace(",", " "),
        "Results of 2020\n  x      f  g\n  1.5    b  007 \n-2.25    a  7\n 30      b  #8",
        '"x" "f" "g"\n"1" 1.5 "b" "007"\n"2" -2.25 "a" "7"\n"3" 30 "b" "#8"\n',
        CLEAN.replace("x,f,g", "x,F,G"),
        CLEAN + "\x1a",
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


def test_a_spreadsheets_mark_for_a_gap_is_missing(read):
    table = read("x;f\n#N/A;a\n1;#NV\n")
    assert table.missing("x").tolist() == [True, False]
    assert table.missing("f").tolist() == [False, True]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([*range(30), "absent"], "'absent' in row 31"),
        ([*range(10)] * 18 + ["oops"] * 2, "'oops' in row 181"),
        ([1, 2, 3, "?"] * 9, r"'\?' in row 4"),
        ([1, 2, 3, '"NA"'] * 9, "'NA' in row 4"),
        ([0, 1, 1, 0, "yes"], "'yes' in row 5"),
        (["1,250", "2,500", "3"], "decimals or thousands"),
        (["1.250", "2,5"], "decimals or thousands"),
        (["1,234.5", "2,5"], "row 1"),
        (["1,5", "2.5"], "decimals or thousands"),
        (["5%", "7%"], "'5%' in row 1"),
        (["$1,200.50", "$3.00"], "row 1"),
        ([f"{i / 10} kg" for i in range(61, 128)] * 3, "'6.1 kg' in row 1"),
        ([f"{i}kg" for i in range(30)], "'0kg' in row 1"),
        (["6.1 kg", "950 g", "7.2 kg", "3 kg", "810 g"], "'6.1 kg' in row 1"),
        ([f"EUR {i}.50" for i in range(30)], "'EUR 0.50' in row 1"),
        ([f"item {i}" for i in range(300)], "300 different values"),
    ],
)
def test_spoilt_numbers_never_become_a_factor(read, values, message):
    table = read(column(values))
    with pytest.raises(pw.DataError, match=message):
        table.is_factor("x") or table.numbers("x")


def test_points_that_may_group_thousands_are_refused_beside_decimal_commas(read):
    with pytest.raises(pw.DataError, match="decimals or thousands"):
        read("x;f\n1.250;0,5\n2.500;1,75\n980;2\n").numbers("x")


@pytest.mark.parametrize("separator", "\t| ")
def test_a_point_is_refused_where_it_may_group_thousands_beside_smaller_numbers(read, separator):
    def numbers(*values):
        return read(column(values).replace(";", separator)).numbers("x").tolist()

    with pytest.raises(pw.DataError, match=r"'1\.250' in row 2, where '\.' could mark"):
        numbers("950", "1.250", "12.400")
    assert numbers("950", "1.250", "12.4") == [950, 1.25, 12.4]
    assert numbers("9.500", "1.250") == [9.5, 1.25]
    assert read("x,g\n950,a\n1.250,a\n").numbers("x").tolist() == [950, 1.25]


@pytest.mark.parametrize(
    "values",
    [
        [0, 1, 2, "3+", 1, 0],
        ["K", 1, 2, 3] * 5,
        ["K", *range(1, 13)] * 5,
        ["control", 0.5, 1, 2] * 5,
        ["None", 1, 2] * 5,
        [f"{year} Q1" for year in range(1981, 2020)],
        ["baseline", "3 days", "7 days"] * 5,
        ["10 mg", "20 mg", "40 mg", "80 mg"] * 5,
        ["none", "1-2", "3-4"] * 5,
        [f"{year}{form}" for year in range(1, 10) for form in "abc"],
    ],
)
def test_a_column_of_few_recurring_labels_is_a_factor(read, values):
    for table in read(column(values)), Table.read({"x": values}, "x"):
        assert table.is_factor("x")
        assert set(table.labels("x").levels) == set(map(str, values))


def test_levels_sort_without_regard_to_case(read):
    assert read(column(["Yes", "no"])).labels("x").levels == ["no", "Yes"]
    found = Table.read({"x": ["b", "B", "Z", "a"]}, "x").labels("x")
    assert (found.levels, found.codes.tolist()) == (["a", "B", "b", "Z"], [2, 1, 3, 0])


def test_labels_that_look_alike_are_handed_over_as_written(read):
    assert read(column(["3.0", "3", "10"])).labels("x").levels == ["3", "3.0", "10"]
    assert read(column(["site1", "SITE1"])).labels("x").levels == ["SITE1", "site1"]


@pytest.mark.parametrize("mark", ["NULL", "null", "Null", "N/A", "n/a", "NaN", "NAN", "nan", "."])
def test_a_bare_mark_for_a_gap_is_missing_among_labels_and_numbers(read, mark):
    table = read(f'x,g\n1,a\n{mark},{mark}\n2,  {mark} \n3,"{mark}"\n4,None\n')
    assert table.missing("x").tolist() == [False, True, False, False, False]
    assert table.missing("g").tolist() == [False, True, True, False, False]


@pytest.mark.parametrize("cells", [('"', '"'), ('"big', 'pipe 5"')])
@pytest.mark.parametrize("place", range(3))
@pytest.mark.parametrize("last", [11, 70])
def test_lone_quotes_never_hide_the_rows_between_them(read, cells, place, last):
    rows = [["x", "g"], *([str(i), "a"] for i in range(80))]
    for index, row in enumerate(rows):
        row.insert(place, {0: "remark", 10: cells[0], last: cells[1]}.get(index, "fine"))
    with pytest.raises(pw.FileError, match=f"on line 11 and closes it on line {last + 1}"):
        read("".join(",".join(row) + "\n" for row in rows))


def test_inch_marks_and_cells_of_several_lines_are_text(read):
    assert len(read('x,size\n1,5" pipe\n2,none\n3,7" pipe\n')) == 3
    assert len(read('x,address\n1,"5 High St\nParis, France"\n2,none\n')) == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("rows_above", [0, 60_000])
def test_a_label_reads_the_same_in_any_unicode_however_late_its_accent(read, encoding, rows_above):
    table = read(("x,g\r\n" + "1,a\r\n" * rows_above + "2,café").encode(encoding))
    assert table.labels("g").levels[-1] == "café"
    assert not table.source.notes


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1252", ["Köln", "München", "Zürich"]),
        ("cp1252", ["Ibáñez", "Muñoz", "Peña"]),
        ("cp1252", ["Bodø", "Oslo", "Tromsø"]),
        ("cp1251", ["Казань", "Москва", "Омск"]),
        ("cp1250", ["Gdańsk", "Kraków", "Łódź"]),
    ],
)
def test_a_code_page_is_detected_and_noted_or_can_be_given(read, tmp_path, encoding, names):
    table = read(column(names * 5).encode(encoding))
    assert table.labels("x").levels == names
    assert encoding[2:] in table.source.notes[0]
    path = tmp_path / "table.csv"
    given = Table.read(pw.TableFile(path, encoding="koi8-r"), "x")
    assert set(given.labels("x").levels) == {x.encode(encoding).decode("koi8-r") for x in names}
    with pytest.raises(pw.FileError, match="as text in utf-8"):
        Table.read(pw.TableFile(path, encoding="utf-8"), "x")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b" \r\n,,\r\n", "empty"),
        (b"PK\x03\x04" + bytes(range(256)), "not text"),
        (b'x,g\n1,"a\n2,b\n', "quote"),
        (b"x,f,g\n1,a,b\n2,a", "Row #3"),
        (b"x,g\n1,5,a\n2,5,b\n", "Row #2"),
        (b"x,y,z\n1,2,3\n4,5\n6,7,8\n", "Row #3"),
        (b"x,y,z\n1,2,3\n4,5,6,7\n", "Row #3"),
        (b"x,g\n1,a\n#DIV/0!,b\n", "'#DIV/0!' in row 2, which is a spreadsheet's error"),
        (b"x,f,g\n1,a,b\nSource: me\n" + b"2,a,b\n" * 9, "no notes.*Source: me"),
    ],
)
def test_a_file_that_cannot_be_trusted_is_refused_with_the_cause(read, content, message):
    with pytest.raises(pw.PlatewiseError, match=message):
        read(content).numbers("x")


def test_a_very_long_cell_is_read(read):
    assert read('x,shape\n1,"' + "1 2, " * 40_000 + '"\n2,\n').numbers("x").tolist() == [1, 2]


@pytest.mark.parametrize(
    "text",
    [
        "x;X\n1,5;2,5\n1234,5;4,5\n",
        "x\tX\n1,5\t2,5\n1234,5\t4,5\n",
        "x;f\n1,5;a, b, c\n1234,5;d, e, f\n",
        "x;f\n1,5;a\n1.234,5;b\n",
        "x;f\n1,5;a\n1\u202f234,5;b\n",
        "x;f\n1.5;a\n1'234.5;b\n",
        'x,f\n1.5,a\n"1,234.5",b\n',
    ],
)
def test_numbers_in_a_local_style_are_read_where_they_have_one_meaning(read, text):
    table = read(text)
    assert not table.is_factor("x")
    assert table.numbers("x").tolist() == [1.5, 1234.5]


@pytest.mark.parametrize("words", [("TRUE", "false"), ("WAHR", "FALSCH"), ("SANN", "USANN")])
def test_booleans_are_read_as_spreadsheets_translate_them(read, words):
    table = read(column(words))
    assert table.is_boolean("x")
    assert table.numbers("x").tolist() == [1, 0]


def test_a_row_that_only_looks_like_a_total_or_a_footnote_stays(read):
    assert len(read("x,X\n" + "".join(f"{i},{(-1) ** i}\n" for i in range(12)))) == 12
    assert len(read("x,X\n1,1\n" + "0,0\n" * 10 + "1,1\n")) == 12
    assert read('x\n1\n""\n').missing("x").tolist() == [False, True]
    assert read("g,x\na,1\nb,\n").missing("x").tolist() == [False, True]
    assert read("g,x\na,1\nNA,NA\n").missing("x").tolist() == [False, True]
    assert read('x,g\n1,a\n2,"b\n\nc d"\n').labels("g").levels == ["a", "b\n\nc d"]


# The 200 values of x have the sum 605, the mean 3.025 and the median 3.
BODY = "".join(f"{'abcd'[i % 4]},{(1, 3, 3, 5.1)[i % 4]}\n" for i in range(200))


@pytest.mark.parametrize(
    ("rows", "number"),
    [
        (BODY + "Total,605\n\nN,200\n", 201),
        (BODY + ",\nTotal,605\n,\nSD,1.45\n", 202),
        (BODY + "Grand total,7\n" + ",\n" * 150, 201),
        (BODY + "Σύνολο,605\n", 201),
        (BODY + ",605\n", 201),
        (BODY + "Mean,3.0\n", 201),
        (BODY + "N,200\n", 201),
        (BODY + "Total,605\ne,1\n", 201),
        (BODY + "Source: me,\n", 201),
        (BODY + "\n* estimated,\n", 201),
        (BODY + "\nSource: me\n", 201),
        (BODY + "Note: a, b and c, all estimated\n* so is d\n", 201),
        (BODY + "(200 rows)\n", 201),
        (BODY + "Totals,7\n", 201),
        ("All,605\n" + BODY, 1),
        ("Avg,9\n" + BODY, 1),
    ],
    ids=range(16),
)
def test_a_total_or_a_footnote_is_refused_by_its_row(read, rows, number):
    with pytest.raises(pw.DataError, match=f"Row {number} .* looks like a total"):
        read("g,x\n" + rows)


@pytest.mark.parametrize("label", ["", "Gemiddelde"])
def test_a_row_of_means_is_refused_whatever_its_label(read, label):
    body = "g,x,f\n" + "".join(f"a,{i % 4},{i % 3}\n" for i in range(60))
    with pytest.raises(pw.DataError, match=r"Row 61 .* looks like a total"):
        read(body.replace(",2\n", ",3\n") + f"{label},1.5,1.33\n")
    assert len(read(body + "a,1.5,1\n")) == 61


def test_a_long_name_with_no_values_is_data(read):
    assert len(read("g,x\n" + BODY + "Wallis and Futuna Islands,\n")) == 201


def test_ranks_are_labels_and_a_few_days_without_a_year_can_be(read):
    assert read(column([f"{i}th" for i in range(4, 21)])).is_factor("x")
    with pytest.raises(pw.DataError, match=r"'May 1' .* write C\(x\)"):
        read(column(["May 1", "June 1"] * 5)).numbers("x")


@pytest.mark.parametrize("label", ["All", "N", "Total"])
def test_a_group_with_a_summarys_name_is_data(read, label):
    row = f"{label},3\n"
    assert len(read("g,x\n" + row + BODY + row)) == 202
    assert len(read("g,x\n" + BODY + row + BODY)) == 401
    if label != "Total":
        assert len(read("g,x\n" + BODY + f"{label},7\n")) == 201


def test_rows_to_predict_are_never_lost(read):
    for separator in ",;\t":
        table = read("x,f,g\n1,u,a\n,,\n3,v,b\n".replace(",", separator))
        assert table.missing("x").tolist() == [False, True, False]
    assert read("x,g\n1,a\n,\n3,b\n").missing("g").tolist() == [False, True, False]
    assert read("g,x\na,\nb,\n\nc,\nNew York,\n").labels("g").levels == [*"abc", "New York"]
    ids = [*"12345678", "newA", "new B"]
    assert len(read("g,x\n" + ",\n".join(ids) + ",\n").labels("g").levels) == 10


def test_a_command_can_say_what_was_assumed(read, capsys, monkeypatch):
    monkeypatch.setattr(logging.getLogger("platewise.io.tables.sources"), "handlers", [])
    outputs.show_reading_notes()
    read(column(["Zürich"]).encode("cp1252"))
    assert capsys.readouterr().err.startswith("Note: The file was read as Windows-1252")


def test_negatives_with_an_en_dash_are_numbers(read):
    table = read(column(["\u20131.5", "\u20132.5", "\u20133", "4"]))
    assert not table.is_factor("x")
    assert table.numbers("x").tolist() == [-1.5, -2.5, -3, 4]


def test_booleans_are_data_to_a_deep_model(tmp_path):
    for text in [",a,b\nr1,TRUE,FALSE\nr2,FALSE,TRUE\n", "TRUE,FALSE\nFALSE,TRUE\n"]:
        (tmp_path / "t.csv").write_text(text)
        found = arrays.read(tmp_path / "t.csv")
        assert found.matrix(found.names).tolist() == [[1, 0], [0, 1]]


@pytest.mark.parametrize("cell", ["1.23E+11", "4.01E+15", "4E+15", "1.2345678901234568e+17"])
def test_a_rounded_id_is_refused_however_few_its_digits(read, cell):
    with pytest.raises(pw.DataError, match="a long id"):
        read(f"x,g\n1,{cell}\n").labels("g")


def test_ids_that_a_spreadsheet_rounded_are_refused_but_such_numbers_are_not(read):
    table = read("x;g\n1,23457E+11;1,23457E+11\n2;7\n")
    assert not table.is_factor("x")
    assert table.numbers("x").tolist() == [1.23457e11, 2]
    with pytest.raises(pw.DataError, match="row 1, a long id"):
        table.labels("g")


def test_a_name_is_found_as_it_is_typed(tmp_path):
    (tmp_path / "t.csv").write_bytes('"body\nmass",cafe\u0301\u00a0noir\n1,2\n'.encode())
    assert list(Table.read(tmp_path / "t.csv", "`body mass` ~ `café noir`").source.columns) == [
        "body mass",
        "café noir",
    ]


@pytest.mark.parametrize("row", [1, 30_000])
@pytest.mark.parametrize("line", ["1,a,extra\n", "1\n"])
def test_a_ragged_row_is_refused_by_its_number(read, row, line):
    with pytest.raises(pw.FileError, match=rf"Row #{row + 2}\b"):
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
    assert labels.Known(known.levels, known.numeric).match(new).tolist() == expected


def test_an_accent_is_one_label_however_it_is_composed(read):
    assert read("x,f\n1,caf\u00e9\n2,cafe\u0301\n").labels("f").levels == ["caf\u00e9"]


@pytest.mark.parametrize("row", ['1,"a"b', '1,"a\\"b"', '1,"a'])
def test_a_quote_that_does_not_end_its_cell_is_refused_by_its_line(read, row):
    with pytest.raises(pw.FileError, match="opens a cell on line 3"):
        read(f"x,g\n1,a\n{row}\n" + "2,b\n" * 5)


def test_spaces_around_quotes_and_spare_separators_are_passed_over(read):
    table = read('x,g\n1, "a,b" \n2,c,,\n3,5" disc\n4,"d,",\n')
    assert table.labels("g").levels == ['5" disc', "a,b", "c", "d,"]
