import gpulab as gl
from gpulab import nn
from tests.helpers import weaker_device


def test_a_large_tensor_is_summarised_and_not_downloaded():
    x = gl.linspace(-1, 3, 1 << 18)
    x[5], x[6:8] = float("nan"), float("-inf")
    before = gl.counters()
    text, page = repr(x), x._repr_html_()
    assert (gl.counters() - before).downloaded_bytes < x.nbytes / 20
    for shown in (text, page):
        assert all(part in shown for part in ("(262144,)", "float32", "mean 1", "std 1.155", "1 NaN", "2 -inf"))
    assert "min -1 ████████████████ max 3" in text
    assert x._repr_mimebundle_(include=None, exclude=None) == {"text/plain": text, "text/html": page}


def test_small_tensors_show_their_values():
    assert repr(gl.tensor(2.5)) == "tensor(2.5)"
    assert repr(gl.tensor([[1, 2], [3, 4]])) == "tensor(shape=(2, 2), dtype=int64)\n  [[1, 2],\n   [3, 4]]"
    assert repr(gl.zeros(0, 3)) == "tensor(shape=(0, 3), dtype=float32)"
    weight = nn.Parameter(gl.tensor([0.5], gl.bfloat16))
    assert repr(weight) == "Parameter(shape=(1,), dtype=bfloat16, requires_grad=True)\n  [0.5]"
    assert "grad_fn=neg" in repr(-weight)


def test_inside_a_capture():
    shown = []

    @gl.capture
    def double(x):
        shown.append(repr(x * 2))
        return x * 2

    assert double(gl.ones(200)).sum().item() == 400
    assert "(200,)" in shown[0] and "being recorded" in shown[0]


def test_released_tensors():
    x = gl.ones(300)
    x.free()
    assert "free()" in repr(x) and "free()" in x._repr_html_()
    with weaker_device(threads=128):
        gone = gl.ones(3)
    assert "shut down" in repr(gone)
