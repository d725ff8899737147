import re

import pytest

import gpulab as gl
from tests.kernels.sources import NAIVE, SAXPY, SNAKE, TILED

HEAD = "input float x[n];\noutput float y[n];\n"
MAIN = "void main() {\n  y[0] = x[0];\n}\n"


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("layout(local_size_x = 64) in\n\n" + HEAD + MAIN, 1, "a semicolon is missing"),
        (HEAD + "layout(local_size_x = 64) in // wide\n" + MAIN, 3, "a semicolon is missing"),
        (HEAD[:-2] + "\n" + MAIN, 2, "a semicolon is missing"),
        ("shared float s[4]\n" + HEAD + MAIN, 1, "a semicolon is missing"),
        (HEAD + "threads n\ny[i] = 1;", 3, "a semicolon is missing"),
        (HEAD + "constant float a = 2.0\ny[i] = a;", 3, "a semicolon is missing"),
        (HEAD + "float v = x[i]\n\ny[i] = v;", 5, "missing at the end of line 3"),
        (HEAD.replace("output", "ouput") + "y[i] = 1;", 2, "did you mean `output`"),
        (HEAD.replace("input", "in") + MAIN, 1, "did you mean `input`"),
        (HEAD + "uniform float a;\ny[i] = a;", 3, "did you mean `constant`"),
        (HEAD + "const float a;\ny[i] = a;", 3, "declared with `constant`"),
        (HEAD + "thread n;\ny[i] = 1;", 3, "did you mean `threads`"),
        (HEAD + "threads = n;\ny[i] = 1;", 3, "declared as `threads n;`"),
        (HEAD + "float v = x[i];\nconstant float a;\ny[i] = a * v;", 4, "comes after the body has begun"),
        (HEAD + "y[i] = f(x[i]);\nfloat f(float v) { return v; }", 4, "this function comes after"),
        (HEAD + 'float v = x[i];\n#include "math.glsl"\ny[i] = erf(v);', 4, "this #include comes after"),
        (HEAD + "void main() {\n  constant float a;\n  y[0] = a;\n}", 4, "cannot stand inside braces"),
        (HEAD + MAIN + "y[0] = 1;", 6, "outside `main`"),
        (HEAD + "y[i] = 1; // no barrier() here\nbarrier();", 4, "would miss its barrier"),
        (HEAD + "void wait() { barrier(); }\ny[i] = 1;\nwait();", 5, "would miss its barrier"),
        (HEAD + "threads n, 2;\ny[i] = 1;", 3, "a line of threads"),
        (HEAD + "layout(local_size_x = 8, local_size_y = 8) in;\ny[i] = 1;", 3, "a line of threads"),
        (HEAD + "threads n;\ngroups n;\ny[i] = 1;", 4, "not both"),
        (HEAD + "input w[n];", 3, "first the type"),
        (HEAD + "input float w[n, n];", 3, "each size has its own brackets"),
        (HEAD + "input float w[];", 3, "give its size a name"),
        (HEAD + "input float w[filter];\ny[i] = 1;", 3, "that word is GLSL's own"),
        (HEAD + "constant int k = 2.5;\ny[i] = k;", 3, "its default cannot be 2.5"),
        (HEAD + "constant float n;\ny[i] = 1;", 1, "is also a float constant"),
        ("input float x[m][n];\noutput float y[m][n];\ny[i] = x[row, column];", 3, "write x(row, column)"),
        ("#define K 2;\n" + HEAD + "y[i] = x[i] * K + 1;", 1, "ends without a semicolon"),
        ("#define K = 2\n" + HEAD + "y[i] = K;", 1, "has no `=`"),
        (HEAD + '#include "maths.glsl"\ny[i] = 1;', 3, "no shader file"),
        (HEAD + "y[i] = 1;  # one", 3, "a comment starts with //"),
        (HEAD + "y[i] = 2 \N{MINUS SIGN} x[i];", 3, "which GLSL does not know"),
        (HEAD + "void main() {\n  if (n > 0) {\n    y[0] = 1;\n  y[1] = 1;\n}", 4, "never closed"),
        (HEAD + "void main() {\n  if (n > 0)\n    y[0] = 1;\n  }\n}", 6, "closes nothing"),
        (HEAD, 2, "has no statement to run"),
        (HEAD + "y[i] = x[i] ^ 2;", 3, "type 'float' and a right operand of type 'int' (a power is pow"),
        (HEAD + "if (i > 0 and i < 3) y[i] = 1;", 3, "`and` is written `&&`"),
        (HEAD + "y[i] = fmaxf(x[i], 0);", 3, "in GLSL it is max"),
        (HEAD + "int j = i;\ny[j] = 1;", 3, "convert it with int(...)"),
        (HEAD + "double v = x[i];\ny[i] = float(v);", 3, "uses double"),
    ],
)
def test_a_mistake_is_named_at_its_line(source, line, words):
    for text in (source, "\ufeff" + source.replace("\n", "\r\n")):
        with pytest.raises(gl.ShaderError, match=re.escape(words)) as raised:
            gl.Kernel(text)
        assert re.findall(r"^> +(\d+) \|", str(raised.value), re.MULTILINE) == [str(line)]


@pytest.mark.parametrize("source", [SAXPY, NAIVE, TILED, SNAKE])
def test_right_lines_are_not_blamed_for_a_wrong_one(source):
    spread = "#define JOIN(a, b) a ## b\n" + source.replace("input float", "input float\n").replace(" = ", " =\n")
    wrong = "typo".join(spread.rsplit(";", 1)).replace("typo", " + typo;")
    with pytest.raises(gl.ShaderError, match="'typo' : undeclared identifier"):
        gl.Kernel(wrong)
