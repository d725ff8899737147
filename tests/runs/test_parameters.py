import json
import math

import nbformat
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.runs.job import Program
from gpulab.runs.parameters import Assignments
from gpulab.runs.sweeps import trial_name
from gpulab.runs.values import UNKNOWN, as_code, as_text, from_code, parse_value, split_values

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2) | st.tuples(inner) | st.dictionaries(st.text(max_size=2), inner, max_size=2)
    ),
    max_leaves=3,
)
CODE = """größe, b = "é", 2; c: int = 3
d = [
    4,
]
derived = [größe, b, c, d]
b = "later"
"""


@given(st.dictionaries(st.sampled_from(["größe", "b", "c", "d"]), VALUES))
def test_values_arrive_as_they_are_and_lines_keep_their_numbers(parameters):
    exec(code := Assignments([CODE], [0], "here").replaced(parameters)[0], variables := {})
    assert repr(variables["derived"]) == repr(list(({"größe": "é", "b": 2, "c": 3, "d": [4]} | parameters).values()))
    assert code.split("\n")[4:] == CODE.split("\n")[4:]


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), max_size=6))
def test_different_trials_get_different_safe_folders(points):
    points += [{"a": value} for value in (1, "1", 1.0, True, "True", "true", "../x", "1,b=2")] + [{"a": 1, "b": 2}]
    points += [{"a": value} for value in (math.inf, "inf", "+inf", -math.inf, "-inf", math.nan, "nan")]
    names = {trial_name(point).lower() for point in points}
    assert len(names) == len({repr(sorted(point.items())) for point in points})
    assert not any("/" in name or name.startswith(".") or len(name) > 120 for name in names)


@given(VALUES)
def test_a_value_that_is_stored_or_shown_reads_back_the_same(value):
    assert repr(from_code(as_code(value))) == repr(value)
    assert repr(parse_value("p", as_text(value))) == repr(value)


@pytest.mark.parametrize(
    ("default", "meanings"),
    [
        (True, {"false": False, "FALSE": False, "False\r": False, "no": False, "on": True, "0": 0, "'false'": "false"}),
        (1.0, {"inf": math.inf, "-Inf": -math.inf, "nan": math.nan, "064": 64, "1e-3": 0.001, "none": None}),
        (None, {"true": True, "null": None, "inf": math.inf, "a b": "a b", "": "", "1#2": "1#2", "no": "no"}),
        ("l2", {"none": "none", "inf": "inf", "[ab]": "[ab]", "None": None, "false": False, "1e-3": 0.001, "é": "é"}),
        ("true", {"false": "false"}),
        ([1], {"[relu, true,-inf]": ["relu", True, -math.inf], "1,2": (1, 2), '{"a": null}': {"a": None}}),
        (UNKNOWN, {"relu": "relu", "'1'": "1", "(1, 2)": (1, 2), "false": False, "µ": "µ"}),
    ],
)
def test_values_from_the_command_line(default, meanings):
    assert repr({text: parse_value("p", text, default) for text in meanings}) == repr(meanings)


@pytest.mark.parametrize(
    ("default", "text", "message"),
    [
        (True, "flase", "not true or false"),
        (True, "", "not true or false"),
        (0.1, "0,01", "not a number"),
        (0.1, "1/3", "not a number"),
        (10, "1,000", "takes one value"),
        ([1], "[1, 2", "not a literal"),
        ("v1", "1.10", "for text, or 1.1 for the number"),
        ("v1", "2024_01_01", "for text"),
    ],
)
def test_a_slip_is_refused(default, text, message):
    with pytest.raises(ValueError, match=message):
        parse_value("p", text, default)


def test_a_sweeps_values_are_parted_at_the_outer_commas():
    assert split_values("1e-3, -2,relu,\r") == ["1e-3", "-2", "relu"]
    assert split_values("[64,64],/data/it's.npy,'a,b',b c's") == ["[64,64]", "/data/it's.npy", "'a,b'", "b c's"]


def test_the_assignment_that_counts_is_the_one_replaced(tmp_path):
    cells = ["%load_ext x\nlr = 1\nsize = 1\nsteps = 10**3", "lr = 2\n%gpulab train --epochs size\nsize = 2\nx = 1"]
    cells = [nbformat.v4.new_code_cell(cell) for cell in [*cells, "seed = 0\napi_key = 'abc'"]]
    cells[0].metadata.tags = cells[2].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "a.ipynb")
    program = Program(tmp_path / "a.ipynb")
    assert program.defaults == {"lr": "2", "size": "1", "steps": "10 ** 3", "seed": "0"}
    assert type(program.default("steps")) is int
    assert [
        cell["source"] for cell in json.loads(program.job({"lr": 7, "size": 8, "seed": 9}, 0).content)["cells"]
    ] == [
        "%load_ext x\nlr = 1\nsize = 8\nsteps = 10**3",
        "lr = 7\n%gpulab train --epochs size\nsize = 2\nx = 1",
        "seed = 9\napi_key = 'abc'",
    ]


def test_a_script_may_have_a_bom_and_crlf(tmp_path):
    (path := tmp_path / "é.py").write_bytes("\ufeffname = 'é'\r\nlr = 1\r\n".encode())
    assert Program(path).job({"lr": np.float32(0.5)}, 0).content.decode() == "name = 'é'\nlr = 0.5\n"


def test_mistakes_are_found_before_anything_runs(tmp_path):
    (script := tmp_path / "a.py").write_text("lr = 1")
    with pytest.raises(ValueError, match="no parameter rate; it assigns lr"):
        Program(script).job({"rate": 1}, 0)
    with pytest.raises(TypeError, match="parameter lr"):
        Program(script).job({"lr": object()}, 0)
    with pytest.raises(ValueError, match="rate"):
        Program(lambda lr=1: None).job({"rate": 1}, 0)
    (notebook := tmp_path / "a.ipynb").write_text(json.dumps({"cells": [], "metadata": {}}))
    with pytest.raises(ValueError, match='tag "parameters"'):
        Program(notebook).job({"lr": 1}, 0)
    notebook.write_text("{")
    with pytest.raises(ValueError, match="cannot be read as a notebook"):
        Program(notebook)
