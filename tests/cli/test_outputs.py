import csv
import io

import pytest

from platewise.cli import outputs


def test_a_columns_name_cannot_run_in_a_spreadsheet(capsysbinary):
    outputs.write_table([{"=1+1": [1], 'a,"b': [2], "\x1b[2J": [3]}], None)
    assert capsysbinary.readouterr().out == b'\'=1+1,"a,""b", [2J\n1,2,3\n'


@pytest.mark.parametrize("separator", ",;\t")
def test_no_header_can_start_a_formula_whatever_a_spreadsheet_splits_at(separator, capsys):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", "a;=1", "a,=1", "a\n=1", '";=1']
    outputs.write_table([{name: [-1.5] for name in names}], None)
    header, _ = csv.reader(io.StringIO(capsys.readouterr().out), delimiter=separator)
    assert not [cell for cell in header if cell.lstrip().startswith(tuple("=+-@"))]
