import nbformat
import pytest

from gpulab.cli import main
from gpulab.course import Budget, open_lessons
from gpulab.course.answers import read_script
from tests.course.classroom import DOUBLE, LESSON, SQUARE, WASTEFUL_SQUARE, write_lesson


def test_one_command_gives_the_notebooks_and_never_overwrites_them(tmp_path, capsys):
    command = ["course", "--folder", str(tmp_path), "--copy-only"]
    assert main(command) == 0
    paths = sorted(tmp_path.iterdir())
    for path in paths:
        nbformat.validate(nbformat.read(path, 4))
    exercises = [each for lesson in open_lessons() for each in lesson.exercises]
    found = [(each.exercise, each.source) for path in paths for each in read_script(path, 1).answers]
    assert found == [(each.name, each.starter) for each in exercises] and len(found) == 15
    paths[0].write_text("mine")
    paths[1].unlink()
    assert main(command) == 0
    assert paths[0].read_text() == "mine" and "(1 new)" in capsys.readouterr().out


def test_a_teacher_verifies_a_lesson_and_hands_it_out_without_its_solutions(tmp_path, capsys):
    lesson, solutions = ["--lesson", str(write_lesson(tmp_path))], tmp_path / "solutions"
    solutions.mkdir()
    (solutions / "square.comp").write_text(WASTEFUL_SQUARE)
    assert main(["course", *lesson, "--verify"]) == 1
    said = capsys.readouterr().out
    assert "double has no model solution" in said and "128 reads of global memory, of 64" in said
    (solutions / "square.comp").write_text(SQUARE)
    (solutions / "double.comp").write_text(DOUBLE, encoding="utf-8")
    assert main(["course", *lesson, "--verify"]) == 0

    command = ["course", *lesson, "--folder", str(tmp_path / "out"), "--copy-only"]
    assert main(command) == 0
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["week 1.ipynb", "week 1.py"]
    assert "v * v" not in (tmp_path / "out/week 1.ipynb").read_text(encoding="utf-8")
    assert main([*command, "--solved"]) == 0
    assert [each.source for each in read_script(tmp_path / "out/week 1_solved.ipynb", 1).answers] == [DOUBLE, SQUARE]


def test_verifying_names_each_faulty_exercise_and_goes_on(tmp_path, capsys):
    path = write_lesson(tmp_path)
    path.write_text(LESSON.replace("2 * x", "x[:1]"), encoding="utf-8")
    (tmp_path / "solutions").mkdir()
    (tmp_path / "solutions/square.comp").write_text(SQUARE + "oops")
    assert main(["course", "--lesson", str(path), "--verify"]) == 1
    said = capsys.readouterr().out
    assert "starter of double cannot be marked: the kernel's y has shape" in said
    assert "solution of square cannot be marked: line 4" in said


def test_a_limit_may_be_written_as_in_python():
    budget = Budget({"n": 100}, reads="1.15 * n", writes="n // 8", transactions=1.5 * 5, conflicts="n / 3 * 3")
    assert budget.limits == {"reads": 115, "writes": 12, "transactions": 7, "conflicts": 99}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('reads="n"', 'loads="n"', "line 11: ValueError: a budget limits some of reads, writes"),
        ('reads="n"', 'reads="0.5 * n ** 2"', r"a limit is arithmetic .* not '0.5 \* n"),
        ('reads="n"', 'reads="m"', "uses m, which is not among its sizes"),
        ('{"n": 64}, reads="n"', '{"k": 64}, reads=1', "the budget needs a number for each of n"),
        ('("square",', '("double",', "two exercises are called double"),
        ('("square",', '("a b",', "cannot be 'a b'"),
        ("double, square =", "_ =", "has no exercises"),
        ("output float y[n];", "void main() {}", "the starter must declare the tensors"),
        ("print(", "print((", "SyntaxError"),
    ],
)
def test_a_teachers_mistake_is_named(old, new, message, tmp_path):
    (path := tmp_path / "lesson.py").write_text(LESSON.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=message):
        open_lessons([path])
