import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulab.runs.job import Program
from gpulab.runs.parameters import parse_value, parse_values, substitute
from gpulab.runs.sweeps import trial_name

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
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
    exec(code := substitute(CODE, parameters, "here"), variables := {})
    assert variables["derived"] == list(({"größe": "é", "b": 2, "c": 3, "d": [4]} | parameters).values())
    assert code.split("\n")[4:] == CODE.split("\n")[4:]


@given(st.lists(st.dictionaries(st.sampled_from("ab"), VALUES), max_size=6))
def test_different_trials_get_different_safe_folders(points):
    points += [{"a": value} for value in (1, "1", 1.0, True, "True", "true", "../x", "1,b=2")] + [{"a": 1, "b": 2}]
    names = {trial_name(point).lower() for point in points}
    assert len(names) == len({repr(sorted(point.items())) for point in points})
    assert not any("/" in name or name.startswith(".") or len(name) > 120 for name in names)


def test_values_from_the_command_line():
    assert [parse_value(text) for text in ("1e-3", "relu", "'1'", "a b", "", "(1, 2)")] == [
        *(0.001, "relu", "1", "a b", "", (1, 2))
    ]
    assert parse_values("1e-3,-2,relu,None") == [0.001, -2, "relu", None]
    assert parse_values("[64,64],[128]") == [[64, 64], [128]]
    assert parse_values("/data/a.npy,b c") == ["/data/a.npy", "b c"]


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
