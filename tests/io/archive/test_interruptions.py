"""Saves that are stopped by real signals and by a full disk, and outputs that must be refused."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from saved_fits import STORED

import platewise as pw
from platewise.cli import cache, endings
from platewise.cli.main import app
from platewise.io import files
from platewise.io.archive import container

# The child stops with half of the new file written, and waits there for its signal.
STALL = """
import os, pathlib, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
def stall(descriptor):
    os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
    print("stalled", flush=True)
    # A signal that comes just before a sleep, or to another thread, is handled only after it.
    for _ in range(6000):
        time.sleep(0.01)
os.fsync = stall
"""
SAVE = """
import numpy
from platewise.io.archive import container
container.write("fit.pw", {"kind": "deep"}, {"new": numpy.ones(10_000)})
"""
COMMAND = "from platewise.cli.main import main; main()"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache, "enable", lambda: None)
    shutil.copy(STORED / "v3-mixed.pw", "fit.pw")
    Path("x.csv").write_text("y,x,g\n1,2,0\n")
    return tmp_path


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def stopped(number, script, *arguments):
    """Return the status and the standard error of a child that gets a signal as it saves."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", STALL + script, *arguments], **pipes) as child:
        assert child.stdout.readline() == "stalled\n", child.stderr.read()
        child.send_signal(number)
        errors = child.communicate(timeout=30)[1]
    return child.returncode, errors


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_in_the_middle_of_a_save_leaves_the_old_file(number, folder):
    before = files_in(folder)
    assert stopped(number, SAVE)[0] == -number
    after = files_in(folder)
    assert before.items() <= after.items()
    # Only Ctrl-C unwinds a program that has no handlers of its own.
    assert len(after) - len(before) == (number != signal.SIGINT)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_leaves_no_traceback_and_no_scratch_file(number, folder):
    Path("out.csv").write_text("the last good file")
    before = files_in(folder)
    arguments = "predict", "fit.pw", "x.csv", "--out", "out.csv"
    status, errors = stopped(number, COMMAND, *arguments)
    assert (status, "Traceback" in errors, files_in(folder)) == (-number, False, before)


def test_a_full_disk_leaves_the_old_file_and_is_found_before_the_work(folder):
    before = files_in(folder)
    script = f"""
import resource, platewise
from platewise.io import files
for room, work in (1000, {SAVE!r}), (0, "files.check_output('new.pw')"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    try:
        exec(work)
    except platewise.FileError as error:
        print(error)
"""
    printed = subprocess.check_output([sys.executable, "-B", "-c", script], text=True)
    assert printed.splitlines() == [
        f"Cannot write '{x}.pw': File too large." for x in ("fit", "new")
    ]
    assert files_in(folder) == before


def test_the_library_leaves_signals_alone(folder):
    before = list(map(signal.getsignal, signal.valid_signals()))
    pw.load("fit.pw").save("again.pw")
    assert list(map(signal.getsignal, signal.valid_signals())) == before


def test_a_finished_fit_whose_folder_has_gone_is_kept_elsewhere(folder, monkeypatch, capsys):
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    fit = pw.load("fit.pw")
    with pytest.raises(pw.FileError, match=r"gone/fit\.pw.* is saved as") as error:
        endings.keep(fit, Path("gone/fit.pw"), as_json=False, checkpoint=None)
    assert pw.load(str(error.value).split("'")[-2]).summary() == fit.summary()
    assert capsys.readouterr().out == f"{fit}\n"


@pytest.mark.parametrize(
    "line",
    [
        "fit IN --formula y~x --out OUT",
        "deep fit IN --latent 1 --out OUT",
        "deep fit x.csv --latent 1 --start IN --out OUT",
        "deep fit x.csv --latent 1 --covariates IN --out OUT",
        *(f"{x} {y} --out OUT" for x in ("predict", "simulate") for y in ("IN x.csv", "fit.pw IN")),
        *(
            f"deep {command} {inputs} --out OUT"
            for command in ("evaluate", "embed", "reconstruct", "impute")
            for inputs in ("IN x.csv", "fit.pw IN", "fit.pw x.csv --covariates IN")
        ),
        "deep sample IN --out OUT",
        "deep sample fit.pw --covariates IN --out OUT",
        "deep spectrum IN --out OUT.png",
        "plot IN --out OUT.png",
        "plot fit.pw IN --out OUT.png",
    ],
)
def test_every_command_refuses_a_bad_output_before_it_reads_anything(line, folder):
    line, ending = line.removesuffix(".png"), ".png" if line.endswith(".png") else ".csv"
    Path(given := f"in{ending}").write_text("an input that no command could read")
    Path(f"soft{ending}").symlink_to(given)
    Path(f"hard{ending}").hardlink_to(given)
    Path(f"loop{ending}").symlink_to(f"loop{ending}")
    Path(f"folder{ending}").mkdir()
    os.mkfifo(f"pipe{ending}")
    before = files_in(folder)
    refusals = dict.fromkeys(["in", "soft", "hard", "absent/../in"], "is an input")
    refusals |= dict.fromkeys(["absent/out", "folder", "loop", "pipe", "x" * 300], "Cannot write")
    for out, message in refusals.items():
        with pytest.raises(pw.FileError, match=message):
            app(
                line.replace("IN", given).replace("OUT", out + ending).split(),
                standalone_mode=False,
            )
    assert files_in(folder) == before


def test_a_commands_checkpoint_replaces_neither_its_input_nor_its_output(folder):
    Path("a.checkpoint").symlink_to("x.csv")
    Path("b").symlink_to("b.checkpoint")
    for out in "ab":
        with pytest.raises(pw.FileError, match="is an input"):
            app(f"deep fit x.csv --latent 1 --out {out}".split(), standalone_mode=False)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ("x.csv", "is an input"),
        ("c.npy", "is an input"),
        ("fit.pw", "is a saved fit"),
        ("notes.txt", "Cannot use the checkpoint"),
        ("absent/run", "Cannot write"),
    ],
)
def test_a_checkpoint_never_replaces_another_file(checkpoint, message, folder):
    np.save("c.npy", np.ones(1))
    Path("notes.txt").touch()
    before = files_in(folder)
    with pytest.raises(pw.FileError, match=message):
        pw.fit(pw.DeepLatent(1), "x.csv", covariates="c.npy", checkpoint=checkpoint)
    assert files_in(folder) == before


def test_a_save_through_a_link_keeps_the_link_and_the_permissions(folder):
    Path("link").symlink_to("fit.pw")
    Path("fit.pw").chmod(0o600)
    container.write("link", {"kind": "deep"}, {})
    assert container.read("fit.pw").document == {"kind": "deep"}
    assert Path("fit.pw").stat().st_mode & 0o777 == 0o600


def test_a_read_only_output_is_refused(folder, monkeypatch):
    # Tests may run as root, whom no permission stops.
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(pw.FileError, match="read-only"):
        files.check_output("fit.pw")


@pytest.mark.parametrize("path", [None, 3, "a\0b", "", "~no such user/fit.pw"])
def test_what_is_no_path_is_refused(path, folder):
    for use in (pw.load, pw.load("fit.pw").save):
        with pytest.raises(pw.FileError):
            use(path)
