import runpy

import numpy as np
import pytest

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn
from gpulab.building.export import to_source
from gpulab.building.net import Net


def test_an_exported_network_gives_the_same_results(tmp_path):
    net = Net(5, tokens=9)
    net.block("embed", "Embedding(8)\nDropout(0.5)")
    text = "mix = Parallel(Linear(np.int64(4)), [Linear(4), F.silu])\nResidual(LSTM(8))\nlambda x: x[:, -keep:].mean(1)"
    net.block("body", text, {"np": np, "F": F, "keep": 2})
    files = gl.export(net, tmp_path / "größe_model.py")
    model, x = runpy.run_path(files[0])["load"](), net.example_input(3)
    assert type(model).__name__ == "GrößeModel"
    assert "building" not in files[0].read_text(encoding="utf-8")
    np.testing.assert_array_equal(model(x).numpy(), net.eval()(x).numpy())


def test_a_module_from_a_variable_becomes_an_argument():
    net, variables = Net(3), {}
    net.block("body", "encoder\nLinear(2)", {"encoder": nn.Linear(3, 4)})
    exec(to_source(net), variables)
    model = variables["Network"](encoder=nn.Linear(3, 4))
    assert model.load_state_dict(net.state_dict()) == ([], [])


def test_files_are_replaced_only_when_asked(tmp_path):
    net, weights = Net(3), tmp_path / "model.safetensors"
    net.block("body", "Linear(2)")
    weights.write_text("mine")
    with pytest.raises(FileExistsError, match=r"model\.safetensors"):
        gl.export(net, tmp_path / "model.py")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    gl.export(net, tmp_path / "model.py", overwrite=True)
    assert set(gl.load(weights)) == {"body.0.weight", "body.0.bias"}


@pytest.mark.parametrize("change", [lambda body: setattr(body[0], "p", 0.1), lambda body: body.append(nn.Tanh())])
def test_a_change_by_hand_is_not_silently_left_out(change):
    net = Net(3)
    change(net.block("body", "Dropout(0.5)"))
    with pytest.raises(ValueError, match="changed by hand"):
        to_source(net)
