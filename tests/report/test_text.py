import dataclasses
import html
import io
import re

import matplotlib
import numpy as np
import pytest

import platewise as pw
from platewise.cli import answers
from platewise.deep.postfit import plots
from platewise.report.text import one_line

NAME, RESPONSE = "_$a$ <b>", "=$y$"
LABELS = ["\x1b[31mred", "$1 or $2", "<img src=x>", "[bold]a[/]", "=1+1", "a\nVerdict: ok", r"\$"]
SHOWN = [r"\x1b[31mred", *LABELS[1:5], r"a\nVerdict: ok", r"\$"]


@pytest.fixture(scope="module")
def fit(sleepstudy):
    """The model of `sleep_ml`, so that nothing more is compiled."""
    ids = dict(zip(sleepstudy.Subject.unique(), [*LABELS, *"abcdefghijk"], strict=True))
    table = sleepstudy.assign(Subject=sleepstudy.Subject.map(ids))
    table = table.rename(columns={"Days": NAME, "Reaction": RESPONSE, "Subject": "\x1b[2J$g$"})
    return pw.fit(f"`{RESPONSE}` ~ `{NAME}` + (1 + `{NAME}` | `\x1b[2J$g$`)", table, ml=True)


def drawn(figure):
    """Return each piece of text as it is rendered. Mathematics would come in several pieces."""
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(picture := io.StringIO(), format="svg")
    return list(map(html.unescape, re.findall(r">([^<>]+)</text>", picture.getvalue())))


def test_only_what_a_terminal_would_obey_is_escaped():
    assert one_line("\x1b[0m\r\n\t\x9b\u202e") == r"\x1b[0m\r\n\t\x9b\u202e"
    assert one_line(text := "é 5\u00a0kg 東京\u3000👩\u200d💻 \\n") == text


def test_a_summary_shows_names_as_they_are(fit):
    assert NAME in str(fit)
    for shown in (str(fit), fit._repr_html_()):
        assert "\x1b" not in shown
        assert r"\x1b[2J$g$" in shown
    assert html.escape(NAME) in fit._repr_html_()
    assert "mathjax_ignore" in fit._repr_html_()


def test_a_summarys_frame_holds_names_exactly_and_shows_them_as_text(fit):
    frame = fit.summary().to_frame().sort_values("sd")
    assert any("\x1b[2J" in name for name in frame.index)
    assert "\x1b" not in repr(frame) + frame._repr_html_()
    assert html.escape(NAME) in frame._repr_html_()
    assert frame._repr_html_().startswith('<div class="tex2jax_ignore mathjax_ignore">')


def test_every_frame_of_a_fit_shows_names_as_text(fit):
    for frame in (fit.draws(), fit.group_effects(), fit.marginal_effects()):
        assert "\x1b" not in repr(frame) + frame._repr_html_()
        assert "mathjax_ignore" in frame._repr_html_()


def test_a_summary_says_what_was_assumed_of_the_file(sleepstudy, sleep_ml, tmp_path):
    sleepstudy.assign(town="Zürich").to_csv(tmp_path / "t.csv", index=False, encoding="cp1252")
    summary = pw.fit(sleep_ml.summary().model["formula"], tmp_path / "t.csv", ml=True).summary()
    assert summary.rows == len(sleepstudy)
    assert any("read as Windows-1252" in note for note in summary.notes)


def test_a_commands_table_has_each_label_on_one_line_in_straight_columns(fit, capsys):
    answers._show(fit.group_effects(), as_json=False)
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 1 + 2 * 18
    assert len(set(map(len, lines))) == 1
    assert all(any(label in line for line in lines) for label in SHOWN)


@pytest.mark.parametrize(
    ("kind", "wanted"),
    [
        ("coefficients", [NAME]),
        ("groups", SHOWN),
        ("check", [f"`{RESPONSE}`", r"\x1b[2J$g$, in order"]),
        ("effect", [NAME]),
    ],
)
def test_a_plot_draws_labels_as_they_are(fit, kind, wanted):
    texts = drawn(fit.plot(kind))
    assert all(any(label in text for text in texts) for label in wanted)


def test_a_legend_keeps_a_name_that_begins_with_an_underscore(fit):
    renamed = {f"_${j}$": each for j, each in enumerate(fit.summary().parameters.values())}
    summary = dataclasses.replace(fit.summary(), parameters=renamed)
    figure = type(fit)(fit.fitted._replace(summary=summary)).plot("convergence")
    assert len(renamed.keys() & drawn(figure)) == 4


def test_a_deep_models_map_draws_its_columns_names_as_they_are():
    figure = plots._maps(LABELS, [("data", np.eye(len(LABELS)))])
    assert set(SHOWN) <= set(drawn(figure))
