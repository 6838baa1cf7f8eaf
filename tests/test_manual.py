"""The manual's examples run, its references match the code, and its links lead somewhere."""

import dataclasses
import inspect
import re
import shlex
import sys
from pathlib import Path

import pytest

import platewise as pw
from platewise.cli import cache
from platewise.cli.main import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
API, COMMAND_LINE = ROOT / "docs/api.md", ROOT / "docs/command-line.md"
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
NUMBER = re.compile(r"(-?\d+\.\d+)")
FLAG = re.compile(r"(?<![\w-])--?[a-z][a-z-]*")
FITS = pw.MixedFit, pw.HierarchyFit, pw.DeepFit
# Members that only the package itself uses.
INTERNAL = {"input_files", "of"}

by_name = {"ids": lambda page: page.name}


def blocks(page):
    return FENCED.findall(page.read_text())


def prose(page):
    return FENCED.sub("", page.read_text())


def shell_lines(script):
    lines = (shlex.split(line, comments=True) for line in script.replace("\\\n", "").splitlines())
    return [words[2:] if words[:2] == ["uv", "run"] else words for words in lines if words]


def commands(command=None, path=()):
    """Return every command and group of commands, by the words that name it."""
    command = command or app
    found = {path: command}
    for name, inner in getattr(command, "commands", {}).items():
        found |= commands(inner, (*path, name))
    return found


def command_of(words):
    known = commands()
    path = max((path for path in known if tuple(words[: len(path)]) == path), key=len)
    return path, known[path]


def flags_of(command):
    return {name for each in command.params for name in each.opts if name.startswith("-")}


def is_runnable(words):
    """Several machines cannot be had in a test. `test_a_command_line_is_valid` parses those."""
    return words[:2] == ["python", "-c"] or (
        words[0] == "platewise" and "--coordinator" not in words
    )


def run_shell(script):
    for words in filter(is_runnable, shell_lines(script)):
        if words[0] == "python":
            exec(words[2], {})
        else:
            assert not app(words[1:], standalone_mode=False)


def assert_shows(shown, printed):
    """The words must be the same. A number may differ by its Monte Carlo error and its rounding."""
    shown, printed = (NUMBER.split(text) for text in (shown, printed))
    assert [each.split() for each in printed[::2]] == [each.split() for each in shown[::2]]
    for expected, found in zip(shown[1::2], printed[1::2], strict=True):
        last_digit = 10.0 ** -len(expected.split(".")[1])
        assert float(found) == pytest.approx(float(expected), abs=0.02 + 1.01 * last_digit)


def has_examples(page):
    return any(
        label == "python" or (label == "sh" and any(map(is_runnable, shell_lines(text))))
        for label, text in blocks(page)
    )


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), **by_name)
def test_the_examples_run_and_their_fits_are_ok(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "enable", lambda: None)
    names, printed = {}, ""
    for label, text in blocks(page):
        if label == "python":
            exec(text, names)
        elif label == "sh":
            run_shell(text)
        elif page != COMMAND_LINE:
            assert_shows(text, printed)
        sys.stdout.flush()
        printed = capsys.readouterr().out
        assert set(re.findall(r"Verdict: (\w+)", printed)) <= {"ok"}
    assert not names or names["fit"].verdict == "ok"


@pytest.mark.parametrize("page", PAGES, **by_name)
def test_no_example_escapes_under_another_label(page):
    """A `text` block is the output of the example before it, or the commands' synopsis."""
    assert "```" not in prose(page)
    labels = [label for label, _ in blocks(page)]
    for before, label in zip(["", *labels], labels, strict=False):
        is_checked = label == "text" and (before in ("python", "sh") or page == COMMAND_LINE)
        assert label in ("python", "sh") or is_checked


@pytest.mark.parametrize("page", PAGES, **by_name)
def test_a_command_line_is_valid(page):
    for words in (x for label, text in blocks(page) if label == "sh" for x in shell_lines(text)):
        if "platewise" in words:
            arguments = words[words.index("platewise") + 1 :]
            path, command = command_of(arguments)
            assert not hasattr(command, "commands")
            command.make_context("platewise", arguments[len(path) :])
        for place, word in enumerate(words):
            if word.endswith(".py"):
                source = (ROOT / word).read_text()
                assert all(flag in source for flag in FLAG.findall(" ".join(words[place:])))
    for line in re.findall(r"`(?:uv run )?platewise ([^`]+)`", prose(page)):
        path, command = command_of(line.split())
        assert path or line.startswith("-")
        assert set(FLAG.findall(line)) <= flags_of(command) | {"--help"}
    for script in re.findall(r"\b(?:benchmarks|tests)/[\w/]+\.py", page.read_text()):
        assert (ROOT / script).exists()


def test_the_synopses_have_every_command_argument_and_flag():
    text = "".join(text for label, text in blocks(COMMAND_LINE) if label == "text")
    found = {}
    for synopsis in re.split(r"^platewise ", text, flags=re.MULTILINE)[1:]:
        arguments = re.findall(r"[A-Z]+", re.split(r"\s[\[(]?-", synopsis)[0])
        found[command_of(synopsis.split())[0]] = arguments, set(FLAG.findall(synopsis))
    expected = {}
    for path, command in commands().items():
        arguments = [x.metavar.strip("[].") for x in command.params if x.opts[0][0] != "-"]
        if command.params:
            expected[path] = arguments, flags_of(command)
    assert found == expected


def test_every_flag_is_a_python_argument_or_is_explained():
    flags = set().union(*map(flags_of, commands().values()))
    explained = set(FLAG.findall(prose(COMMAND_LINE)))
    arguments = {f"--{word.replace('_', '-')}" for word in re.findall(r"\w+", API.read_text())}
    assert explained <= flags | {"--help"}
    assert flags - explained - arguments == {"--version"}


def entries():
    """Return the reference's signatures, by name and by (owner, member).

    An item of a list names things in backticks, before its description. In a signature that ends
    with `...`, the keywords are those in the first column of the next table of keywords.
    """
    text, found, owners = API.read_text(), {}, []
    one = r"`(\w+)(\([^`]*\))?`"
    for item in re.finditer(rf"^( *)- ((?:{one}(?:, | and )?)+)", text, re.MULTILINE):
        named = dict(re.findall(one, item[2]))
        for name, signature in named.items():
            if signature.endswith(("(...)", ", ...)")):
                table = text[item.end() :].split("| Keyword |")[1].split("\n\n")[0]
                cells = "".join(re.findall(r"^\|(.*?)\|", table, re.MULTILINE))
                named[name] = {*re.findall(r"\w+", signature + cells)}
        if item[1]:
            found |= {(owner, name): each for owner in owners for name, each in named.items()}
        else:
            owners = list(named)
            found = named | found
    return found


def signature_of(function, documented):
    """Write a signature as the reference does: as names, or as text with some defaults left out."""
    parameters = [x for x in inspect.signature(function).parameters.values() if x.name != "self"]
    if isinstance(documented, set):
        return {each.name for each in parameters}
    plain = [
        x.replace(annotation=x.empty, default=... if f"{x.name}=..." in documented else x.default)
        for x in parameters
    ]
    return str(inspect.Signature(plain)).replace("Ellipsis", "...")


def members_of(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return {name for name in [*dir(kind), *(x.name for x in fields)] if not name.startswith("_")}


def test_the_reference_has_every_public_name_and_every_member_of_a_result():
    found = entries()
    assert {key for key in found if isinstance(key, str)} == set(pw.__all__)
    for kind in (*FITS, pw.Summary):
        listed = {key[1] for key in found if key[0] == kind.__name__}
        assert listed == members_of(kind) - INTERNAL


def test_the_reference_has_the_signatures_of_the_code():
    # The library makes these, so their constructors are not public.
    made = *FITS, pw.Summary, pw.Cluster, pw.NumPyroModel, pw.PlatewiseError
    for key, documented in entries().items():
        if isinstance(key, str):
            thing = getattr(pw, key)
            is_called = not (inspect.isclass(thing) and issubclass(thing, made))
        else:
            owner = getattr(pw, key[0])
            thing = getattr(owner, key[1], None)
            is_called = callable(thing)
            assert key[1] in members_of(owner)
        assert documented == (signature_of(thing, documented) if is_called else ""), key


@pytest.mark.parametrize("page", PAGES, **by_name)
def test_a_name_in_the_prose_exists(page):
    code = " ".join(re.findall(r"`([^`]+)`", prose(page)))
    assert set(re.findall(r"(?<![\w./])pw\.(\w+)", code)) <= set(pw.__all__)
    members = set().union(*map(members_of, FITS))
    assert set(re.findall(r"(?<![\w./])fit\.(\w+)\(", code)) <= members


def anchors(page):
    """Return the anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if not link.startswith(("https://", "http://")):
            name, _, anchor = link.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


@pytest.mark.parametrize("page", PAGES, **by_name)
def test_every_link_leads_to_a_file_and_a_heading(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{target.name}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {target for target, _ in links(PAGES[0])}


@pytest.mark.slow
def test_the_deep_demo_is_ok(monkeypatch, capsys):
    monkeypatch.setattr(cache, "enable", lambda: None)
    run_shell("platewise deep demo")
    assert "Verdict: ok" in capsys.readouterr().out
