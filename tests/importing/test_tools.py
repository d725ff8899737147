"""`gl.compare`, and the magics on an imported model."""

import copy

import pytest
import torch
from IPython.core.error import UsageError

import gpulab as gl
from tests.importing.architectures import bert, stirred
from tests.importing.test_modules import Model
from tests.notebook.conftest import shell  # noqa: F401


def test_compare_finds_the_first_layer_and_changes_neither_model():
    theirs, x = stirred(Model()), torch.randn(5, 4)
    ours, before = gl.from_torch(theirs, x), copy.deepcopy(theirs.state_dict())
    assert gl.compare(ours, theirs, x).first is None
    assert all(torch.equal(x, before[name]) for name, x in theirs.state_dict().items())
    assert theirs.head.weight.grad is None and ours.blocks[0].norm.num_batches_tracked.item() == 0
    ours.blocks[1].norm.bias.detach().add_(1)
    found = gl.compare(ours, theirs, x)
    assert found.first.name == "blocks.1.norm" and "weights differ" in repr(found)


def test_compare_pairs_a_port_by_hand_and_finds_a_wrong_gradient():
    class Leaky(gl.nn.Module):
        def forward(self, x):
            return x + (x.relu() - x).detach()

    theirs = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2))
    ours = gl.nn.Sequential({"up": gl.nn.Linear(4, 4), "act": Leaky(), "down": gl.nn.Linear(4, 2)})
    ours.load_state_dict(dict(zip(ours.state_dict(), theirs.state_dict().values(), strict=True)))
    found = gl.compare(ours, theirs, x := torch.randn(5, 4))
    assert (found.first.name, found.first.their_name, found.unpaired) == ("up", "0", ["act"])
    assert found.first.output < 1e-5 < found.first.gradient and "outputs agree" in found.verdict()
    assert not gl.compare(ours, theirs, x, names={"act": "1"}).unpaired
    with pytest.raises(TypeError, match="ours comes first"):
        gl.compare(theirs, ours, x)


def test_the_magics_take_an_imported_model_and_its_dict(shell, capsys):  # noqa: F811
    theirs, _, batch = bert()
    shell.push({"theirs": theirs, "batch": batch})
    with pytest.raises(UsageError, match="%gpulab import net theirs"):
        shell.run("%gpulab grads theirs batch")
    with pytest.raises(UsageError, match="theirs is in use"):
        shell.run("%gpulab import theirs theirs batch")
    shell.run("%%gpulab profile --no-roofline\ntheirs(**batch);")
    assert "cannot see inside theirs" in capsys.readouterr().err
    for line, shown in [
        ("import net theirs batch", "BertForMaskedLM"),
        ("compare theirs", "They agree"),
        ("summary --no-time", "bert.encoder.layer.0.attention.self.query"),
        ("grads net batch", "bert.embeddings"),
        ("train batch --steps 4 --lr 0.01 --no-dashboard", "4 steps"),
        ("compare theirs batch --no-gradients", "part at bert.embeddings.word_embeddings"),
    ]:
        shell.run(f"%gpulab {line}")
        assert shown in capsys.readouterr().out, line
    assert ("activation", "bert.encoder.layer.0.output") in list(gl.Inspection(shell.user_ns["net"]).contents)
