"""One label that is spelt in two ways, in the training rows and in new ones."""

import datetime

import pytest

import platewise as pw
from platewise.io.pieces import Pieces
from platewise.io.tables.table import Table
from platewise.mixed import families
from platewise.mixed.build import pieces
from platewise.mixed.formula import design, groupings, parser
from platewise.mixed.predictor import OF_RESPONSE
from platewise.runtime.cluster import ALONE

ALIKE = [("site1", "SITE1"), ("3", "3.0"), ("Ärzte", "ärzte"), ("Drug", "Drug."), ("a b", "a  b")]


def grouped(text, labels, count=1):
    parsed = parser.parse(text)
    table = parsed.read({"y": range(12), "x": range(12), "g": [*labels, "other"] * 4})
    training = design.training_rows(parsed, Pieces.of(table))
    state = design.learn_state(parsed, table) | {OF_RESPONSE: {}}
    return pieces.build(parsed, families.named("gaussian"), state, training, count, ALONE)


def find(known, new):
    grouping = groupings.groups_in(("g",), Table.read({"g": known}, "g"))[0]
    found = grouping.find(Table.read({"g": new}, "g"))
    return [None if each < 0 else grouping.labels()[0][each] for each in found]


@pytest.mark.parametrize("pair", ALIKE)
@pytest.mark.parametrize("terms", ["(1 | g)", "(1 | x:g)", "ave(x, g)", "relevel(g, 'other')"])
def test_labels_that_look_alike_are_refused_by_name(terms, pair):
    with pytest.raises(pw.DataError, match=r"write C\(g\)") as raised:
        grouped(f"y ~ {terms}", pair)
    assert all(repr(each) in str(raised.value) for each in pair)


@pytest.mark.parametrize("terms", ["g", "I(g == 'site1')", "(1 | g)"])
def test_they_are_refused_as_levels_in_comparisons_and_across_pieces(terms):
    with pytest.raises(pw.DataError, match="has both"):
        grouped(f"y ~ {terms}", ALIKE[0], count=3)


@pytest.mark.parametrize("pair", ALIKE)
def test_c_keeps_them_apart(pair):
    found = grouped(f"y ~ C(g) + I(C(g) == '{pair[0]}') + (1 | C(g))", pair)
    assert [(each.name, len(each)) for each in found.groupings] == [("g", 3)]
    assert found.pieces.first.design.mean.values.sum(axis=0).tolist() == [12, 4, 4, 4]


@pytest.mark.parametrize("pair", [("01", "1"), ("1.1", "1.10"), ("Munster", "Münster")])
def test_labels_that_differ_in_more_are_two_groups(pair):
    assert len(grouped("y ~ (1 | g)", pair).groupings[0]) == 3


@pytest.mark.parametrize(
    ("known", "new"),
    [
        (["ab1", "ab2"], ["AB2"]),
        (["ab1", "ab2"], ["ab1", "new", "AB2"]),
        (["2024-02-01", "2024-02-13"], ["13/02/2024"]),
        (["2024-02-01", "2024-02-13"], ["2/1/24"]),
        (["2024-02-01", "2024-02-13"], ["01.02.2024"]),
        (["2024-02-01", "2024-02-13"], ["Feb 13, 2024"]),
        (["2024-02-01", "2024-02-13"], [20240213]),
        (["2024-02-01", "2024-02-13"], [45335]),
        (["01-Feb-24", "13-Feb-24"], [datetime.date(2024, 2, 13)]),
        (["1/2/2024", "13/2/2024"], ["01/02/2024"]),
        (["Zürich", "Köln"], ["Zürich".encode().decode("cp1252")]),
        (["Zürich", "Köln"], ["K?ln"]),
        (["Zürich", "Köln"], ["K\ufffdln"]),
        ([each.encode("cp1251").decode("cp1252") for each in ("Омск", "Пермь")], ["Пермь"]),
        (["Łódź", "Kraków"], ["Łódź".encode("cp1250").decode("latin-1")]),
    ],
)
def test_a_known_id_in_another_spelling_is_not_taken_for_a_new_group(known, new):
    with pytest.raises(pw.DataError, match="looks like the fit's"):
        find(known, new)


@pytest.mark.parametrize(
    ("known", "new", "expected"),
    [
        (["ab1", "ab2"], ["ab3", "AB4"], [None, None]),
        (["Омск", "Пермь"], ["Тверь"], [None]),
        (["01/02/2024", "03/02/2024"], ["02/01/2024"], [None]),
        (["2024-01-02", "2024-01-03"], ["2024-02-01", "x"], [None, None]),
        (["1-13-5", "1-2-3"], ["13-1-5"], [None]),
        (["a", "A", "b"], ["A", "B"], ["A", None]),
        ([20001, 20002], [20003, 20001], [None, "20001"]),
    ],
)
def test_wholly_new_groups_are_new(known, new, expected):
    assert find(known, new) == expected
