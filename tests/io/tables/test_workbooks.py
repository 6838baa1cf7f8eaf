import datetime
import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import xlsxwriter

import platewise as pw
from platewise.deep import examples
from platewise.io.tables import labels
from platewise.io.tables.table import Table

HEADER = ["y", "x", "g"]
ROWS = [[1.5, 10, "a"], [-2.25, 20, "a"], [0.1, 30, "b"]]
FORMULA = "y ~ x + (1 | g)"


def merged_header(sheet, workbook):
    for place, name in enumerate(HEADER):
        sheet.merge_range(0, place, 1, place, name, workbook.add_format())


@pytest.fixture
def book(tmp_path):
    def write(rows, *, at=(0, 0), edit=None, others=None):
        path = tmp_path / "book.xlsx"
        with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as workbook:
            for name, cells in ((others or {}) | {"data": rows}).items():
                sheet = workbook.add_worksheet(name)
                for index, row in enumerate(cells):
                    sheet.write_row(at[0] + index, at[1], row)
            if edit is not None:
                edit(sheet, workbook)
        return path

    return write


@pytest.mark.parametrize(
    ("rows", "how"),
    [
        ([HEADER, *ROWS], {}),
        ([HEADER, *ROWS], {"at": (3, 2)}),
        ([["Results"], ["Exported", 2020, "by me"], [], HEADER, *ROWS], {}),
        ([HEADER, *ROWS, [" "]], {}),
        ([HEADER, *ROWS, *[[" "]] * 150], {}),
        ([[], [], *ROWS], {"edit": merged_header}),
        ([["Y", "X", "G"], *ROWS], {}),
        ([HEADER, *([str(cell) for cell in row] for row in ROWS)], {}),
        ([HEADER, *ROWS], {"edit": lambda s, _: s.write_formula("B3", "=2*B2", None, 20)}),
        ([HEADER, *ROWS], {"edit": lambda s, _: s.write("H2", "a remark")}),
        (
            [HEADER, *ROWS],
            {"at": (1, 1), "edit": lambda s, w: s.merge_range("D3:D4", "a", w.add_format())},
        ),
        ([HEADER, *ROWS], {"others": {"about": [["y", "yield"], ["x", "dose"]], "spare": []}}),
    ],
)
def test_a_workbook_as_people_lay_it_out_reads_like_the_clean_table(book, rows, how):
    table = Table.read(book(rows, **how), FORMULA)
    assert table.numbers("y").tolist() == [1.5, -2.25, 0.1]
    assert table.numbers("x").tolist() == [10, 20, 30]
    assert table.labels("g").codes.tolist() == [0, 0, 1]


def test_a_sheet_is_only_chosen_where_no_other_could_be_meant(book):
    others = {"new": [HEADER[1:], [5, "a"]]}
    with pytest.raises(pw.DataError, match=r"sheets 'new', 'data'\. Name one"):
        Table.read(book([HEADER, *ROWS], others=others), FORMULA)
    with pytest.raises(pw.DataError, match="Name one"):
        Table.read(book([HEADER, *ROWS], others={"new": [["x"], [5]]}), "y ~ x")

    def hide(sheet, workbook):
        sheet.activate()
        workbook.get_worksheet_by_name("new").hide()

    assert len(Table.read(book([HEADER, *ROWS], others=others, edit=hide), FORMULA)) == 3


def test_a_sheet_is_read_by_its_name(book):
    path = book([HEADER, *ROWS], others={"New rows": [HEADER, [7, 5, "a"]]})
    assert Table.read(pw.TableFile(path, sheet="new rows"), FORMULA).numbers("y").tolist() == [7]
    assert len(Table.read(pw.TableFile(path, sheet="data"), FORMULA)) == 3
    with pytest.raises(pw.FileError, match=r"no sheet 'date'\. Did you mean 'data'"):
        pw.fit(FORMULA, path, sheet="date")


@pytest.mark.parametrize("row", [[None, 60, "Total"], ["* estimated"]])
def test_a_total_or_a_footnote_is_refused_by_its_row(book, row):
    with pytest.raises(pw.DataError, match=r"Row 5 .* looks like a total"):
        Table.read(book([HEADER, *ROWS, [], row]), FORMULA)


def test_marks_for_gaps_and_durations_keep_their_meaning(book):
    def durations(sheet, workbook):
        sheet.write_column("B2", [1.5, 0.25], workbook.add_format({"num_format": "[h]:mm:ss"}))

    table = Table.read(book([["g", "x"], ["NULL"], ["None"]], edit=durations), FORMULA)
    assert table.missing("g").tolist() == [True, False]
    assert table.numbers("x").tolist() == [1.5, 0.25]


def test_booleans_gaps_dates_and_errors_keep_their_meaning(book):
    def errors(sheet, _):
        sheet.write_formula("B3", "=NA()", None, "#N/A")
        sheet.write_formula("D3", "=1/0", None, "#DIV/0!")

    day = datetime.date(2020, 3, 1)
    rows = [["y", "x", "day", "g", "id"], [True, 1, day, "a", 1e17], [False, 0, day, "b", 1]]
    table = Table.read(book(rows, edit=errors), "y x day g id")
    assert table.is_boolean("y")
    assert table.numbers("y").tolist() == [1, 0]
    assert table.missing("x").tolist() == [False, True]
    assert table.labels("day").levels == ["2020-03-01"]
    assert not table.is_factor("day")
    assert table.numbers("day").tolist() == [(day - datetime.date(1970, 1, 1)).days] * 2
    with pytest.raises(pw.DataError, match="'#DIV/0!' in row 2"):
        table.missing("g")
    with pytest.raises(pw.DataError, match="a long id"):
        table.labels("id")


def test_an_empty_row_between_others_is_a_row_of_gaps(book):
    table = Table.read(book([HEADER, ROWS[0], [], ROWS[1]]), FORMULA)
    assert table.missing("x").tolist() == [False, True, False]


def test_a_duration_that_overflows_is_refused(book):
    def edit(sheet, workbook):
        sheet.write("E2", 1.7e9, workbook.add_format({"num_format": "[h]:mm:ss"}))

    with pytest.raises(pw.FileError, match="as a workbook"):
        Table.read(book([HEADER, *ROWS], edit=edit), FORMULA)


def test_a_stored_fraction_is_never_taken_for_thousands(book):
    table = Table.read(book([["y", "x"], [1.125, "1.234,5"], [2.125, "2,5"]]), FORMULA)
    assert table.numbers("y").tolist() == [1.125, 2.125]
    assert table.numbers("x").tolist() == [1234.5, 2.5]
    with pytest.raises(pw.DataError, match=r"'1\.234,5' in row 2"):
        Table.read(book([["x"], [1.125], ["1.234,5"]]), FORMULA).numbers("x")


def test_a_broken_or_empty_workbook_is_refused_by_name(book):
    path = book([HEADER, *ROWS])
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(pw.FileError, match=r"book\.xlsx' as a workbook"):
        Table.read(path, FORMULA)
    with pytest.raises(pw.DataError, match="empty"):
        Table.read(book([]), FORMULA)
    with pytest.raises(pw.FileError, match="limit"):
        Table.read(book([HEADER], edit=lambda s, _: s.write("XFD1048576", "far")), FORMULA)


@pytest.mark.parametrize(
    "rows",
    [
        [["a", "b"], [3, 1.5], [2, 4], [9, 0]],
        [["Results"], [], ["a", "b"], [3, 1.5], [], [2, 4], [9, 0]],
        [[3, 1.5], [2, 4], [9, 0]],
        [[None, "a", "b"], [1, 3, 1.5], [2, 2, 4], [3, 9, 0]],
    ],
)
def test_a_deep_model_finds_its_examples_on_a_sheet(book, rows):
    path = book(rows, at=(1, 1), others={"about": [["Made in", 2020]]})
    values = examples.for_training(path, None, ())[0].values
    np.testing.assert_array_equal(values, [[3, 1.5], [2, 4], [9, 0]])


DAYS = [datetime.date(2020, 1, day) for day in (3, 2, 13)]


@pytest.mark.parametrize(
    ("written", "stored"),
    [
        (["007", "12", "0100"], [7, 12, 100]),
        (["123456789013", "123456789012", "5"], [123456789013, 123456789012, 5]),
        (["2", "1", "100000"], [2.0, 1.0, 1e5]),
        (["1.5", "0.1", "2"], [1.5, 0.1, 2.0]),
        ([str(day) for day in DAYS], DAYS),
        (["true", "false"], [True, False]),
        (["007", "7", "Zoë", "=A1"], None),
    ],
)
def test_ids_match_between_any_two_kinds_of_table(book, tmp_path, written, stored):
    def found(data):
        return Table.read(data, "x g").labels("g")

    tables = []
    for ids in filter(None, (written, stored)):
        frame = pd.DataFrame({"x": 1, "g": ids})
        frame.to_parquet(tmp_path / "t.parquet")

        def as_text(sheet, _, ids=ids):
            for index, label in enumerate(ids if ids is written else [], 1):
                sheet.write_string(index, 1, label)

        path = book([["x", "g"], *([1, each] for each in ids)], edit=as_text)
        tables += map(found, [frame, pl.DataFrame({"g": ids}), tmp_path / "t.parquet", path])
    for encoding, separator in [("utf-8", ","), ("cp1252", ";"), ("utf-16", "\t")]:
        frame = pd.DataFrame({"x": 1, "g": written})
        frame.to_csv(tmp_path / "t.csv", index=False, sep=separator, encoding=encoding)
        tables.append(found(tmp_path / "t.csv"))
    for known, new in itertools.product(tables, repeat=2):
        assert len(known.levels) == len(written)
        matched = labels.Known(known.levels, known.numeric).match(new)
        assert matched.tolist() == known.codes.tolist()
