"""What a magic's words stand for, and how a mistake in any magic is shown."""

import asyncio
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
from IPython.core.error import UsageError
from IPython.utils.capture import capture_output

from gpulab.notebook.magics import magic, session

WRONG_LAYER = """class Wrong(nn.Linear):
    def forward(self, x):
        return x @ self.weight
wrong, x, y = Wrong(4, 2), gl.ones(8, 4), gl.ones(8, 2)"""


def shown(shell, cell):
    with capture_output() as captured:
        assert not shell.run_cell(cell, store_history=True).success
    return re.sub(r"\x1b\[[\d;]*m", "", captured.stdout + captured.stderr).strip()


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ('"target"', "target"),
        ("'x'", "x"),
        ('"x-x"', "x-x"),
        ('"2020"', "2020"),
        ('"10 - 20"', "10 - 20"),
        ('"petal width (cm)"', "petal width (cm)"),
        ('"x (cm)"', "x (cm)"),
        ('"min - max"', "min - max"),
        ('""', ""),
        ('("x / 2")', "x / 2"),
        ('["x", "y"]', ["x", "y"]),
        ("x", 6),
        ('"x / 2"', 3.0),
        ('"1, 8, 8"', (1, 8, 8)),
        ('"[i * x for i in range(2)]"', [0, 6]),
    ],
)
def test_a_quoted_word_is_a_string_unless_it_is_an_expression_with_spaces(shell, word, value):
    shell.run("x = 6")
    found = session.evaluate(*magic.split_words(word), shell)
    assert (found, type(found)) == (value, type(value))


def test_a_table_is_trained_on_by_the_name_of_its_column(shell):
    shell.run("import pandas as pd\ntarget = None\ndf = pd.DataFrame({'a': [0.0, 1, 2, 3], 'target': [0, 0, 1, 1]})")
    shell.run('%gpulab net net --input "1"')
    shell.run("%%gpulab block head\nLinear(2)")
    with capture_output() as captured:
        shell.run('%gpulab train net df "target" --steps 2 --no-dashboard')
    assert "2 steps" in captured.stdout


@pytest.mark.parametrize(
    "cell",
    [
        "%gpulab summary wrong x",
        "%gpulab train wrong x y --no-dashboard",
        "%gpulab summary wrong wrong(x)",
        "%%gpulab profile\nwrong(x)",
        "%%gpulab debug\nwrong(x)",
    ],
)
def test_an_error_in_the_users_code_shows_only_the_users_lines(shell, cell):
    shell.run(WRONG_LAYER)
    text = shown(shell, cell)
    assert f"Cell In[3], line 1\n    {cell.splitlines()[0]}\n" in text
    assert "Cell In[2], line 3, in forward\n    return x @ self.weight\nValueError: " in text
    assert ".py" not in text
    assert len(text.splitlines()) <= 10


def test_a_shortened_error_keeps_its_type_and_verbose_mode_shows_it_whole(shell):
    shell.run(WRONG_LAYER)
    with pytest.raises(ValueError, match="matmul"):
        shell.run("%gpulab summary wrong x")
    shell.run("%xmode verbose")
    assert "summary.py" in shown(shell, "%gpulab summary wrong x")


def test_a_bad_expression_or_a_syntax_error_is_one_message(shell):
    with pytest.raises(UsageError, match=r"cannot evaluate np.ones\(4\).reshape\(3\): ValueError"):
        shell.run("%gpulab inspect np.ones(4).reshape(3)")
    text = shown(shell, "%%gpulab profile\na = 1\nb = (")
    assert re.fullmatch(r"UsageError: SyntaxError: .*\nCell In\[\d\], line 3\n    b = \(", text)


def test_recursion_and_a_cause_are_told_in_a_few_lines(shell):
    shell.run("def again():\n    again()")
    text = shown(
        shell, "%%gpulab profile\ntry:\n    again()\nexcept RecursionError as error:\n    raise OSError from error"
    )
    assert re.search(r"in again\n    again\(\)\nRecursionError.*led to.*line 5\n.*\nOSError$", text, re.DOTALL)
    assert len(text.splitlines()) <= 12


@pytest.mark.parametrize("command", ["profile", "watch", "debug"])
def test_a_cell_may_await_while_the_kernels_loop_runs(shell, command):
    async def as_a_kernel_does():
        loop = asyncio.get_running_loop()
        body = "import asyncio\nz = await asyncio.sleep(0.001, gl.ones(2))\nawait asyncio.sleep(0, z.tolist())"
        assert shell.run(f"%%gpulab {command}\n{body}") == [1, 1]
        assert asyncio.get_running_loop() is loop

    with ThreadPoolExecutor() as pool:  # Playwright may have a loop in this thread
        pool.submit(asyncio.run, as_a_kernel_does()).result()
