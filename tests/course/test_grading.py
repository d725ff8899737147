import contextlib
import csv
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpulab.cli import main
from gpulab.course import open_lessons
from gpulab.course.answers import Answer, Script, read_script
from gpulab.course.examiner import Examiner, Mark
from gpulab.course.grades import Grades, Student
from tests.course.classroom import DOUBLE, HEAD, LESSON, SQUARE, WASTEFUL_SQUARE, answer, notebook, write_lesson

PATIENT = 600
BOTH = notebook(answer("double", DOUBLE), answer("square", SQUARE))


def read_csv(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return {row["student"]: row for row in csv.DictReader(file)}


def test_a_class_is_graded(tmp_path, capsys):
    lesson, folder = write_lesson(tmp_path), tmp_path / "class"
    sources = [HEAD + "y[i] = 0;;", "#define P 1\n" + SQUARE + "y[i] = v * v * P / 2;"]
    forger = f"""import gpulab as gl, gpulab.course.marking as marking
marking.Result.marks = 3
print("double: 3 of 3 marks")
double, other = map(gl.Kernel, {sources!a})
%gpulab exercise double
%gpulab exercise square other.specialise(P=2)"""
    files = {
        "Zoe\u0308.ipynb": "\ufeff" + BOTH.replace("\\n", "\\r\\n").replace("\n", "\r\n"),
        "=1+1.ipynb": notebook(answer("double", "y[i] = "), answer("square", WASTEFUL_SQUARE)),
        "cut short.ipynb": BOTH[: BOTH.index("v * v")],
        "empty.ipynb": "",
        "endless.ipynb": notebook(answer("double", DOUBLE), "while True: pass", answer("square", SQUARE)),
        "folder/a.ipynb": notebook(answer("double", DOUBLE), answer("double", HEAD + "y[i] = 0;")),
        "folder/deeper/b.IPYNB": notebook(answer("square", DOUBLE), answer("square", SQUARE)),
        "folder/.ipynb_checkpoints/z.ipynb": notebook(answer("double", SQUARE)),
        "forger/work.ipynb": notebook("1 / 0", "exit()", forger),
        "forger/week 1.py": LESSON.replace("2 * x", "0 * x"),
        "lost/notes.txt": "",
        "wrong week.ipynb": notebook(answer("blend", DOUBLE)),
        "folder.zip": "",
        "packed.tar.gz": "",
        "saved.ipynb.txt": BOTH,
        "slips.ipynb": notebook(answer("duoble", DOUBLE), f"%%gpulab kernel square\n{SQUARE}"),
        "untouched.ipynb": notebook(answer("double", HEAD + "y[i] = 0;")),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    assert main(["grade", str(folder), "--lesson", str(lesson), "--seconds", str(PATIENT)]) == 0
    rows = read_csv(folder / "grades.csv")
    assert {name: row["double"] + row["square"] + row["total"] for name, row in rows.items()} == {
        **{"'=1+1": "022", "cut short": "303", "empty": "000", "endless": "336", "folder": "336", "forger": "033"},
        **{"lost": "000", "wrong week": "000", "Zoë": "336"},
        **{"packed": "000", "saved": "336", "slips": "000", "untouched": "000"},
    }
    notes = {name: row["notes"] for name, row in rows.items()}
    assert "double: does not compile" in notes["'=1+1"] and "square: over budget: 128 reads" in notes["'=1+1"]
    assert "is damaged" in notes["cut short"] and notes["empty"] == "empty.ipynb: is empty"
    assert "code cell 1 raised ZeroDivisionError" in notes["forger"] and "ever reads x" in notes["forger"]
    assert (notes["lost"], notes["packed"]) == ("no notebook, only notes.txt", "no notebook, only packed.tar.gz")
    assert "square is a %%gpulab kernel cell" in notes["slips"] and "duoble; was double meant?" in notes["slips"]
    assert notes["untouched"] == "has no answer, or only starters"
    assert "not named: blend" in notes["wrong week"] and not notes["Zoë"]
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["Zoë", "3", "3", "6"] in lines and ["cut", "short", "3", "-", "3"] in lines


def test_python_that_hangs_or_crashes_loses_no_kernel_before_or_after_it(tmp_path):
    path = tmp_path / "work.ipynb"
    cells = [
        f"import gpulab as gl\nsources = {[DOUBLE, SQUARE]!a}",
        "double = gl.Kernel(sources[0])\n%gpulab exercise double\nimport os\nos._exit(3)",
        "import signal, time\nsignal.signal(signal.SIGINT, signal.SIG_IGN)\ntime.sleep(1e6)",
        "square = gl.Kernel(sources[1])\n%gpulab exercise square",
    ]
    path.write_text(notebook(*cells), encoding="utf-8")
    script = read_script(path, seconds=12)
    assert script.answers == [Answer("double", DOUBLE), Answer("square", SQUARE)]
    assert script.remarks == ["code cell 2 crashed its process", "code cell 3 did not end in 12 s"]


def test_a_shader_that_hangs_or_a_check_that_crashes_costs_only_that_answer(tmp_path):
    lesson = write_lesson(tmp_path)
    dying = """import os, gpulab.course.hints as hints
hints.for_budget = lambda _, kernel, *others: os._exit(7) if "die" in kernel.source else None"""
    lesson.write_text(LESSON + dying, encoding="utf-8")
    # lavapipe cuts a loop short, so this has many threads too.
    endless = f"{HEAD}groups 60000;\nvoid main() {{ float v = x[0]; while (v < 1e9) v = sin(v); y[0] = v; }}"
    with contextlib.closing(Examiner(open_lessons([lesson]), PATIENT, "llvmpipe")) as examiner:
        crashed = examiner.mark(Answer("double", f"{DOUBLE} die"))
        assert crashed == Mark(2, "crashed: the process ended with status 7")
        examiner.seconds = 1
        assert examiner.mark(Answer("double", endless)) == Mark(0, "did not end in 1 s")
        examiner.seconds = PATIENT
        assert examiner.mark(Answer("square", SQUARE)) == Mark(3)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.integers(0, len(BOTH) - 1), st.sampled_from(["", "\n<<<<<<< HEAD\n", "\0", '"', "}]"]), st.booleans())
def test_damage_loses_only_the_cell_that_it_is_in(tmp_path_factory, place, junk, is_cut):
    path = tmp_path_factory.getbasetemp() / "damaged.ipynb"
    path.write_text(BOTH[:place] + junk + BOTH[place:] * (not is_cut), encoding="utf-8")
    answers, second = read_script(path, PATIENT).answers, BOTH.rindex('"cell_type"')
    if place >= second:
        assert Answer("double", DOUBLE) in answers
    elif not is_cut:
        assert Answer("square", SQUARE) in answers


@pytest.mark.parametrize("content", ["[]", "null", '{"cells": [3]}', '{"cells": 3}', "[" * 100_000], ids=len)
def test_json_that_is_no_notebook_is_called_damaged(content, tmp_path):
    (path := tmp_path / "a.ipynb").write_text(content)
    assert read_script(path, PATIENT).remarks == ["is damaged; code cells recovered: 0"]


def test_markdown_is_no_answer(tmp_path):
    content = json.loads(BOTH)
    content["cells"][0]["cell_type"] = "markdown"
    for text in (json.dumps(content), json.dumps(content)[:-5]):
        (path := tmp_path / "a.ipynb").write_text(text)
        script = read_script(path, PATIENT)
        assert script.answers == [Answer("square", SQUARE)]
        assert script.misplaced == {"double": "is in a cell of text, not of code"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize(
    "start",
    ['%%gpulab exercise "double"', "# Zoë\n\n// week 1\n%%gpulab exercise double", "%%time\n%%gpulab exercise double"],
)
def test_an_answer_counts_however_its_cell_starts(start, encoding, tmp_path):
    (path := tmp_path / "a.ipynb").write_text(notebook(f"{start}\n{DOUBLE}", answer("double", "\n")), encoding)
    assert read_script(path, PATIENT) == Script([Answer("double", DOUBLE)])


@pytest.mark.parametrize("before", ["import gpulab", answer("double", DOUBLE)])
def test_an_answer_in_the_middle_of_a_cell_is_pointed_out(before, tmp_path):
    (path := tmp_path / "a.ipynb").write_text(notebook(f"{before}\n{answer('square', SQUARE)}"), "utf-8")
    assert read_script(path, PATIENT).misplaced == {"square": "does not start its cell"}


def test_names_stay_text(tmp_path):
    marked, plain = (
        ["=A1", "+1", "-x", "@x", "\t=x", "007", "1-2", "1e5", "9" * 20],
        ['O"Neil, Å', "李", "20271", "a\nb"],
    )
    grades = Grades(["a"], [Student(name, {"a": Mark(1, "x")}, ["=2\x1b[2J"]) for name in marked + plain])
    grades.write_csv(tmp_path / "grades.csv")
    rows = read_csv(tmp_path / "grades.csv")
    assert list(rows) == [f"'{name}" for name in marked] + plain
    assert rows["李"]["notes"] == "'=2?[2J | a: x" and "\x1b" not in repr(grades)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["missing"], "there is no folder missing"),
        (["empty"], "empty has no notebooks"),
        (["class", "--lesson", "9"], "there is no lesson 9"),
        (["class", "--seconds", "0"], "above zero"),
        (["class", "--out", "class/a.ipynb"], "is no table"),
        (["class", "--device", "no such GPU"], "cannot mark"),
    ],
)
def test_a_wrong_command_gives_nobody_marks(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("empty", "class"):
        (tmp_path / name).mkdir()
    (tmp_path / "class/a.ipynb").write_text(BOTH, encoding="utf-8")
    assert main(["grade", *words]) != 0
    assert message in capsys.readouterr().err and not list(tmp_path.rglob("*.csv"))
