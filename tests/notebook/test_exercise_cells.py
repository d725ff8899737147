import nbformat
import numpy as np
import pytest
from IPython.core.error import UsageError
from playwright.sync_api import expect

import gpulab as gl
from gpulab.course import open_lessons
from gpulab.course.handouts import notebook_text
from tests.course.classroom import DOUBLE, HEAD, answer, write_lesson
from tests.notebook.jupyterlab import assert_readable


def test_a_cell_is_marked_and_its_kernel_stays(shell, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match="keep that file in the same folder"):
        shell.run(answer("double", DOUBLE))
    write_lesson(tmp_path)
    shell.run(answer("double", HEAD + "y[i] = x[i];"))
    said = capsys.readouterr().out
    assert "double: 0 of 3 marks" in said and ">   4 | y[i] = x[i];" in said
    shell.run(answer("double", DOUBLE))
    assert "double: 3 of 3 marks" in capsys.readouterr().out
    assert shell.run("double(gl.ones(2)).tolist()") == [2, 2]
    shell.run('%gpulab exercise square double --lesson "week 1.py"')
    assert "square: 0 of 3 marks" in capsys.readouterr().out

    with pytest.raises(gl.ShaderError, match="line 4 of the cell"):
        shell.run(answer("double", HEAD + "y[i] = z;"))
    with pytest.raises(gl.ShaderError, match="did not compile"):
        shell.run('%gpulab exercise double --lesson "week 1.py"')
    with pytest.raises(UsageError, match="The exercises are: soft_sign, blend"):
        shell.run("%gpulab exercise softsign")
    with pytest.raises(UsageError, match="not a float"):
        shell.run("%gpulab exercise soft_sign 1.0")


def test_an_answer_is_traced_with_its_exercises_sizes_and_inputs(shell):
    (lesson,) = open_lessons(["memory"])
    shell.run(f"%%gpulab exercise histogram\n{lesson.exercises[-1].starter}")

    def traced(settings=""):
        shell.run(f"%gpulab trace histogram {settings} --into found")
        found = shell.user_ns["found"]
        counts = [i for i, line in enumerate(found.lines) if line.array == "counts"]
        return found.loads["labels"], found.accesses.element[np.isin(found.accesses.line, counts)].max()

    assert (traced(), traced("n=500")) == ((2048, 15), (500, 15))
    assert traced("labels=gl.tensor([1,2])") == (2, 2)
    shell.run(f"%%gpulab kernel histogram\n{DOUBLE.replace('[n]', '[m]')}")
    shell.run("%gpulab trace histogram --into found")
    assert shell.user_ns["found"].label.startswith("m=")


def test_the_last_lesson_ends_with_a_layer_that_learns(shell, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GPULAB_ANSWERS", str(tmp_path / "answers"))  # its solutions are marked elsewhere
    (lesson,) = open_lessons(["layers"])
    for cell in nbformat.reads(notebook_text(lesson, solved=True), 4).cells:
        if cell.cell_type == "code":
            shell.run(cell.source)
    losses = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if line.startswith("step")]
    assert losses[-1] < losses[0] / 100


@pytest.mark.xdist_group("browser")
def test_results_are_readable_live_and_saved_in_both_themes(lab):
    (lesson,) = open_lessons(["memory"])
    exercise = lesson.exercises[0]
    head, solution = f"%%gpulab exercise {exercise.name}\n", lesson.solution(exercise)
    unfinished = solution.replace("c += THREADS) y(r, c) = g * x(r, c);", "c += d) y(r, c) = g * x(r, c); // <b>$x$")
    lab.open("%load_ext gpulab", head + solution, head + exercise.starter, head + unfinished)
    lab.run()
    words = {1: "3 of 3 marks", 2: "1,024 bytes apart", 3: "// <b>$x$"}

    def assert_shown():
        for index, text in words.items():
            expect(lab.output(index)).to_contain_text(text)
            assert_readable(lab.output(index))

    assert_shown()
    lab.save()
    lab.reopen_without_kernel()
    try:
        lab.set_theme("dark")
        assert_shown()
        colour = lab.output(2).locator(".gl-hint").evaluate("hint => getComputedStyle(hint).color")
        assert "255, 255, 255" in colour
    finally:
        lab.set_theme("light")
