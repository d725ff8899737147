"""What users do to an optimiser between its steps has the effect that it has in PyTorch."""

import copy
import pickle
from collections import defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn, optim
from tests.helpers import assert_close

OPTIONS = {"Adam": {"betas": (0.8, 0.6)}, "SGD": {"momentum": 0.5, "dampening": 0.25}}


class Lab:
    """Three parameters, one of them outside the optimiser, in either library. Each public method is an edit."""

    def __init__(self, lib, name):
        self.lib, self.name, self.saved, self.rival = lib, name, None, None
        self.weights = [lib.nn.Parameter(self._random(i, shape)) for i, shape in enumerate([(20, 20), (5,), (5,)])]
        self.optimizer = getattr(lib.optim, name)(self.weights[:2], lr=0.1, **OPTIONS[name])

    def _random(self, seed, shape):
        return self.lib.tensor(np.random.default_rng(seed).standard_normal(shape, np.float32))

    def _step(self, shift):
        for x in self.weights:
            x.grad = None
        sum(((x - shift) ** 2).sum() for x in self.weights).backward()
        self.optimizer.step()

    def clear(self):
        self.optimizer.state.clear()

    def delete(self):
        self.optimizer.state.pop(self.weights[0], None)

    def rebind(self):
        self.optimizer.state = defaultdict(dict)

    def empty_an_entry(self):
        self.optimizer.state[self.weights[1]].clear()

    def replace_a_tensor(self):
        entry = self.optimizer.state[self.weights[0]]
        for key in entry.keys() & {"exp_avg", "momentum_buffer"}:
            entry[key] = entry[key] * 0.5

    def zero_in_place(self):
        for key, value in self.optimizer.state[self.weights[0]].items():
            if self.name == "Adam" or key != "step":
                value.zero_()

    def toggle_maximize(self):
        self.optimizer.param_groups[0]["maximize"] ^= True

    def toggle_momentum(self):
        if self.name == "SGD":
            self.optimizer.param_groups[0]["momentum"] = 0.5 - self.optimizer.param_groups[0]["momentum"]

    def replace_a_group(self):
        self.optimizer.param_groups[0] = self.optimizer.param_groups[0] | {"lr": 0.03}

    def swap_a_parameter(self):
        if len(self.optimizer.param_groups) == 1:
            params = self.optimizer.param_groups[0]["params"]
            self.optimizer.state.pop(params[1], None)
            params[1] = self.weights[2 if params[1] is self.weights[1] else 1]

    def add_or_drop_a_group(self):
        groups = self.optimizer.param_groups
        if len(groups) == 1:
            spare = self.weights[2 if groups[0]["params"][1] is self.weights[1] else 1]
            self.optimizer.add_param_group({"params": spare, "lr": 0.2})
        else:
            self.optimizer.state.pop(groups.pop()["params"][0], None)

    def assign_data(self):
        self.weights[0].data = self.weights[0].data * 0.5

    def transpose_data(self):
        self.weights[0].data = self.weights[0].data.t()

    def step_a_rival(self):
        self.rival = self.rival or self.lib.optim.SGD(self.weights[::-1], lr=0.05)
        self.rival.step()

    def reload(self):
        known = [x for group in self.optimizer.param_groups for x in group["params"]]
        for x in [x for x in self.optimizer.state if not any(x is each for each in known)]:
            del self.optimizer.state[x]
        self.optimizer.load_state_dict(self.optimizer.state_dict())


EDITS = [name for name in vars(Lab) if not name.startswith("_")]


def run(lib, name, edits, captured=False, inside=None):
    lab = Lab(lib, name)
    first = getattr(lab, inside) if inside else lambda: None

    def step(shift):
        first()
        lab._step(shift)

    call = gl.capture(step) if captured else step
    for i, edit in enumerate([None, *edits]):
        if edit:
            getattr(lab, edit)()
        for j in range(4):
            call(lib.tensor(float(i - j)))
    assert not captured or inside or call.replays > 3
    return lab.weights


@pytest.mark.filterwarnings("ignore:.*runs plainly")  # after many edits
@settings(max_examples=15, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(list(OPTIONS)), st.lists(st.sampled_from(EDITS), min_size=3, max_size=5), st.booleans())
def test_edits_between_steps(name, edits, captured):
    for ours, theirs in zip(run(gl, name, edits, captured), run(torch, name, edits), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("edit", EDITS)
def test_each_edit_between_replays(edit):
    for ours, theirs in zip(run(gl, "Adam", [edit], captured=True), run(torch, "Adam", [edit]), strict=True):
        assert_close(ours, theirs)


@pytest.mark.filterwarnings("ignore:.*runs plainly")
@pytest.mark.parametrize("edit", ["clear", "rebind", "replace_a_tensor", "zero_in_place", "assign_data", "reload"])
def test_an_edit_inside_a_captured_step(edit):
    for ours, theirs in zip(run(gl, "Adam", [None], True, edit), run(torch, "Adam", [None], False, edit), strict=True):
        assert_close(ours, theirs)


def test_tensors_of_the_state_stay_live_until_they_are_removed():
    lab = Lab(gl, "Adam")
    lab._step(0)
    removed, kept = (lab.optimizer.state[x]["exp_avg"] for x in lab.weights[:2])
    before = removed.numpy()
    lab.delete()
    lab._step(1)
    assert lab.optimizer.state[lab.weights[1]]["exp_avg"] is kept and np.array_equal(removed.numpy(), before)
    assert [entry["step"].item() for entry in lab.optimizer.state.values()] == [2, 1]


def test_state_of_the_wrong_shape_is_refused_before_anything_changes():
    lab = Lab(gl, "Adam")
    lab._step(0)
    before = lab.weights[0].numpy()
    lab.optimizer.state[lab.weights[1]]["exp_avg"] = gl.zeros(1)
    with pytest.raises(ValueError, match=r"exp_avg has shape \(1,\), and its parameter \(5,\)"):
        lab._step(0)
    assert np.array_equal(lab.weights[0].numpy(), before)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_by_itself(duplicate):
    lab, twin = Lab(gl, "Adam"), Lab(gl, "Adam")
    lab._step(0)
    twin.weights, twin.optimizer = duplicate((lab.weights, lab.optimizer))
    for step in (gl.capture(twin._step), lab._step):
        for _ in range(4):
            step(1)
    assert_close(twin.weights[0], lab.weights[0])


@pytest.mark.parametrize("captured", [False, True])
def test_views_as_parameters_write_through(captured):
    def story(lib):
        whole, tied = lib.arange(12.0).reshape(3, 4), lib.nn.Parameter(lib.ones(3))
        weights = [view.detach().requires_grad_() for view in (whole[:2], whole[1:, ::2], whole.t(), tied)] + [tied]
        optimizer = lib.optim.SGD(weights, lr=0.1, momentum=0.5, weight_decay=0.1)

        def step():
            optimizer.zero_grad()
            sum((x * x).sum() for x in weights).backward()
            optimizer.step()

        step = gl.capture(step) if captured and lib is gl else step
        for _ in range(4):
            step()
        return lib.cat([whole.flatten(), tied])

    assert_close(story(gl), story(torch))


def test_optimisers_that_share_a_layer_settle_into_replays():
    def story(lib):
        shared, *heads = (lib.nn.Parameter(lib.ones(3) * value) for value in (1, 2, 3))
        pairs = [(head, lib.optim.Adam([shared, head], lr=0.1)) for head in heads]

        def step():
            for head, optimizer in pairs:
                optimizer.zero_grad()
                ((shared * head - 1) ** 2).sum().backward()
                optimizer.step()

        step = gl.capture(step) if lib is gl else step
        for _ in range(10):
            step()
        assert lib is torch or step.traces <= 5
        return lib.cat([shared, *heads])

    assert_close(story(gl), story(torch))


def test_moved_weights_survive_a_recording_that_fails():
    x = nn.Parameter(gl.ones(3))
    optimizer = optim.SGD([x], lr=0)
    x.data, x.grad = x.data * 2, gl.ones(3)
    with pytest.raises(ZeroDivisionError):
        gl.capture(lambda: (optimizer.step(), 1 / 0))()
    assert x.tolist() == [2, 2, 2]


def test_clipping_and_stepping_outside_leave_a_captured_backward_replaying():
    def story(lib):
        weights = [lib.nn.Parameter(lib.ones(3) * value) for value in (1, 2)]
        optimizer = lib.optim.SGD(weights, lr=0.1)

        def backward(shift):
            optimizer.zero_grad()
            (weights[0] * weights[1] * shift).sum().backward()

        backward = gl.capture(backward) if lib is gl else backward
        for shift in range(6):
            backward(lib.tensor(shift - 1.5))
            lib.nn.utils.clip_grad_norm_(weights, 4.0)
            lib.nn.utils.clip_grad_value_(weights, 1.8)
            optimizer.step()
        assert lib is torch or backward.traces <= 2
        return lib.cat([*weights, *(x.grad for x in weights)])

    assert_close(story(gl), story(torch))
