import numpy as np
import pandas as pd
import pytest
import torch

import gpulab as gl
import gpulab.nn.functional as F
from gpulab import nn, optim
from tests.helpers import assert_close

X = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)
Y = np.arange(32) % 8


def stack(depth, activation, gain=1.0):
    model = nn.Sequential(*(nn.Linear(8, 8, activation=activation) for _ in range(depth)), nn.Linear(8, 8))
    with gl.no_grad():
        for layer in model:
            layer.weight *= gain
    return model


def kinds(model, **options):
    return {finding.kind: finding.layers for finding in gl.gradient_report(model, X, Y, **options).findings}


def test_the_figures_are_pytorchs():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    peer = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 8))
    model.load_state_dict(peer.state_dict())
    optimizer, peer_optimizer = optim.AdamW(model.parameters(), 0.01), torch.optim.AdamW(peer.parameters(), 0.01)
    gl.fit(model, X, Y, epochs=2, optimizer=optimizer, shuffle=False)
    for _ in range(3):  # the third is the step that the report foresees
        before = torch.nn.utils.parameters_to_vector(peer[0].parameters()).detach()
        peer_optimizer.zero_grad()
        hidden = peer[0](torch.tensor(X))
        hidden.retain_grad()
        loss = torch.nn.functional.cross_entropy(peer[1:](hidden), torch.tensor(Y))
        loss.backward()
        peer_optimizer.step()
    step = torch.nn.utils.parameters_to_vector(peer[0].parameters()).detach() - before

    report = gl.gradient_report(model, X, Y, optimizer=optimizer)
    first = report.layers[0]
    assert [layer.name for layer in report.layers] == ["0", "1", "2"] and not report.findings
    assert_close(report.samples[-1].loss, loss)
    assert_close(first.activation.std, hidden.std(correction=0))
    assert_close(first.activation_gradient.norm, hidden.grad.norm())
    assert_close(first.gradient_norm, torch.cat([p.grad.ravel() for p in peer[0].parameters()]).norm())
    assert_close(first.update_ratio, step.norm() / before.norm())
    assert "No fault in 6 tests, but 1 more could not be made.\nNot made: learning: it needs 100 steps" in str(report)


def test_looking_changes_nothing():
    def train(look):
        gl.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.5))
        optimizer = optim.AdamW(model.parameters())
        for _ in range(2):
            F.cross_entropy(model(gl.tensor(X)), gl.tensor(Y)).backward()
            if look:
                gl.gradient_report(model, X, Y, optimizer=optimizer)
                gl.Inspection(model, X, Y, optimizer=optimizer).select("activation gradient", "1")
            optimizer.step()
        return {name: x.numpy() for name, x in model.state_dict().items()}, gl.get_rng_state()

    np.testing.assert_equal(train(True), train(False))


def test_vanishing_exploding_and_saturated():
    assert "0" in kinds(stack(6, "sigmoid"))["vanishing"]
    assert "0" in kinds(stack(6, "relu", 20))["exploding"]
    assert kinds(stack(1, "tanh", 50))["saturated"] == ("0",)


def test_dead_units_and_no_gradient():
    model = stack(2, "relu")
    with gl.no_grad():
        model[1].bias[:6] = -100
    report = gl.gradient_report(model, X, Y)
    assert report.layers[1].dead == (model[1](model[0](gl.tensor(X))).numpy().max(0) == 0).mean() >= 0.75
    assert kinds(model)["dead"] == ("1",)
    with gl.no_grad():
        model[1].bias[:] = -100
    assert kinds(model)["no gradient"] == ("0", "1")

    model = nn.Linear(8, 8)
    model.spare, model.frozen = nn.Linear(8, 8), nn.Linear(8, 8).requires_grad_(False)
    assert kinds(model) == {"no gradient": ("spare",)}


def test_the_pace_and_non_finite_values():
    model = stack(1, "relu")
    assert set(kinds(model, optimizer=optim.SGD(model.parameters(), 1e-6))) == {"slow"}
    assert set(kinds(model, optimizer=optim.SGD(model.parameters(), 100))) == {"fast"}
    with gl.no_grad():
        model[1].weight[0, 0] = float("nan")
    assert kinds(model) == {"non-finite": ("1",)}


@pytest.mark.parametrize("snapshot_bytes", [0, 1 << 20])
def test_a_recorder_follows_fit_and_does_not_disturb_it(snapshot_bytes):
    def train(*callbacks):
        gl.manual_seed(0)
        model = stack(1, "relu")
        first = gl.fit(model, X, Y, epochs=3, lr=0.01, shuffle=False, callbacks=callbacks)
        return model, gl.fit(model, X, Y, epochs=2, optimizer=first.optimizer, shuffle=False, callbacks=callbacks)

    recorder = gl.GradientRecorder(share=1e9, snapshot_bytes=snapshot_bytes)
    model, history = train(recorder)
    assert history.loss == train()[1].loss
    samples = {sample.step: sample for sample in gl.gradient_report(model, recorder=recorder).samples}
    assert max(samples) == 5
    assert_close(samples[3].loss, history.loss[0])


def test_a_recorder_in_a_loop_of_ones_own_stays_small():
    model, recorder = stack(0, None), gl.GradientRecorder(capacity=4)
    for step in range(10):
        recorder.record(step, model, X, Y)
    steps = [sample.step for sample in gl.gradient_report(model, recorder=recorder).samples]
    assert len(steps) == 4 and (steps[0], steps[-1]) == (0, 9)


def test_a_batch_is_read_as_fit_reads_it():
    table = pd.DataFrame((X * 9).astype(int), columns=list("abcdefgh")).assign(label=Y)
    model = stack(0, None)
    gl.fit(model, table, "label")
    report = gl.gradient_report(model, table[table.columns[::-1]], "label")
    assert_close(report.samples[-1].loss, F.cross_entropy(model(gl.tensor(X * 9).long().float()), gl.tensor(Y)))


def test_without_targets_or_a_batch():
    assert "random direction" in str(gl.gradient_report(stack(1, "relu"), X))
    with pytest.raises(ValueError, match="no batch"):
        gl.gradient_report(stack(1, "relu"))
