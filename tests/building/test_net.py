"""Writing blocks again: what is kept, what is refitted, and that a mistake loses nothing."""

import copy

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab import nn
from gpulab.building.builder import align


def make(**blocks):
    net = gl.Net(4)
    for name, text in blocks.items():
        net.block(name, text)
    return net


def snapshot(net):
    return [(path, layer.path, layer) for path, layer in net.named_modules()], net.blocks().keys(), gl.get_rng_state()


def test_a_block_is_replaced_where_it_stands_and_later_ones_are_refitted():
    net = make(first="Linear(4)\nLinear(5)", middle="Linear(6)\nLinear(7)", last="Linear(2)")
    kept = [net.first[0], net.middle[1], net.last[0]]
    net.block("first", "Linear(4)\nLinear(9)")
    assert list(net.blocks()) == ["first", "middle", "last"]
    assert [net.first[0], net.middle[1], net.last[0]] == kept
    assert net.middle[0].weight.shape == (6, 9)


def test_equal_layers_each_keep_their_own_weights():
    net = make(body="Linear(4) * 5")
    before = list(net.body)
    net.block("body", "Linear(4, bias=False)\nLinear(4) * 3\nLinear(4, bias=False)")
    assert list(net.body)[1:4] == before[1:4]
    net.block("body", "Tanh()\nResidual(Linear(4), ReLU)\nLinear(4)  # a remark\n\nLinear( 4 )")
    assert [net.body[1].inner[0], net.body[2], net.body[3]] == before[1:4]
    assert before[1].path == "body.1.inner.0"


@given(st.lists(st.integers(0, 3), max_size=8), st.lists(st.integers(0, 3), max_size=8))
def test_alignment_pairs_as_many_equal_items_as_there_are(old, new):
    pairs = align(old, new)
    assert all(new[j] == old[i] for j, i in pairs.items())
    assert len(set(pairs.values())) == len(pairs) == sum(min(old.count(v), new.count(v)) for v in range(4))


def test_variables_count_as_they_were_when_the_block_was_written():
    net, variables = make(first="Linear(3)"), {"width": 5}
    net.block("second", "Linear(width)", variables)
    variables["width"] = 6
    net.block("first", "Linear(2)")
    assert net.second[0].weight.shape == (5, 2)
    assert net.block("second", "Linear(width)", variables)[0].weight.shape == (6, 2)


def test_blocks_are_inserted_and_removed():
    net = make(first="Linear(3)", last="Linear(2)")
    net.block("middle", "Linear(8)", before="last")
    assert (list(net.blocks()), net.last[0].in_features) == (["first", "middle", "last"], 8)
    net.remove_block("first")
    assert (list(net.blocks()), net.middle[0].in_features) == (["middle", "last"], 4)


def test_changes_by_hand_survive_until_their_block_is_written_again():
    net = make(first="Linear(3)", middle="Linear(5)\nLinear(5)", last="Linear(2)")
    by_hand = net.middle[1] = nn.Linear(5, 7)
    net.block("first", "Linear(3)\nTanh()")
    assert net.middle[1] is by_hand
    assert net.last[0].in_features == 7
    assert net.block("middle", "Linear(5)\nLinear(5)")[1].out_features == 5


def test_new_layers_take_the_networks_mode():
    net = make(body="Linear(3)").eval()
    net.block("body", "Linear(3)\nResidual(Dropout())")
    assert not any(layer.training for layer in net.modules())


def test_a_captured_function_follows_a_rewritten_block():
    net = make(body="ReLU()")
    forward, x = gl.capture(lambda x: net(x)), gl.tensor([[-1.0, 0, 1, 2]])
    assert forward(x).tolist() == [[0, 0, 1, 2]]
    net.block("body", "LeakyReLU(0.5)")
    assert forward(x).tolist() == [[-0.5, 0, 1, 2]]


def test_a_copy_is_rewritten_apart_from_the_original():
    net = make(body="Linear(3)\nLinear(2)")
    twin = copy.deepcopy(net)
    twin.block("body", "Linear(3)\nLinear(7)")
    assert (twin.body[0] is not net.body[0], net.body[1].out_features) == (True, 2)
    np.testing.assert_array_equal(twin.body[0].weight.numpy(), net.body[0].weight.numpy())


def test_dispatches_name_the_line_of_their_layer():
    net = make(body="Linear(8)\nResidual(\n    Linear(8),\n)")
    with gl.fusion(False), gl.profile() as profile:
        net(net.example_input(2)).sum().backward()
    seen = {(each.layer, each.phase, each.code) for each in profile.dispatches if each.layer}
    lines = {"body.0": "Linear(8)", "body.1": "Residual(", "body.1.inner": "Linear(8),"}
    assert {(layer, code) for layer, _, code in seen} == set(lines.items())
    assert ("body.1.inner", "backward", "Linear(8),") in seen


@pytest.mark.parametrize("text", ["\ufeffLinear(3)\r\n# größer\r\nTanh()\r\n", "  Linear(3),\n\n  Tanh(),"])
def test_line_endings_and_indentation_do_not_matter(text):
    assert repr(make(body=text)) == repr(make(body="Linear(3)\nTanh()"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("Liner(3)", "did you mean Linear"),
        ("Linear(3", "never closed"),
        ("Linear()", "missing a required argument: 'out_features'"),
        ("Linear(5, 3)", r"the input has 4.*: Linear\(3\)"),
        ("Linear(2.5)", "out_features must be a whole number"),
        ("Linear(0)", "is empty"),
        ("Linear(width)", "'width' is not defined"),
        ("Linear(3, activation='rel')", "'rel'"),
        ("Linear(10**12)", "OutOfMemoryError"),
        ("Conv2d(3, 3)", r"Its input is \[batch, 4\]"),
        ("Residual(Linear(3))", "Residual: "),
        ("Embedding(8)", "--tokens"),
        ("import os", "one layer"),
        ("forward = Tanh()", "taken"),
        ("3", "expected a layer"),
        ("lambda x: x.shape[0]", "must return a tensor"),
        ("Tanh() * -1", "repeats"),
        ("Tanh() * 100 * 100", "at most"),
    ],
)
def test_a_mistake_names_its_line_and_changes_nothing(line, words):
    net = make(body="Linear(4)", last="Linear(2)")
    before = snapshot(net)
    with pytest.raises(gl.BlockError, match=f"(?s)^block body, line 3: .*{words}") as caught:
        net.block("body", f"Residual(Linear(4))\nSigmoid()\n{line}\nTanh()")
    assert str(caught.value).endswith(line)
    assert snapshot(net) == before


def test_a_later_block_that_no_longer_fits_is_named():
    net = make(first="Linear(6)", last="Tanh()\nUnflatten(1, (2, 3))")
    before = snapshot(net)
    with pytest.raises(gl.BlockError, match=r"(?s)block last, line 2: .*--remove"):
        net.block("first", "Linear(5)")
    assert snapshot(net) == before


@pytest.mark.parametrize("name", ["train", "history", "input_shape", "_blocks", "a.b", "", "class"])
def test_a_block_cannot_take_a_name_that_means_something_else(name):
    with pytest.raises(gl.BlockError, match="name"):
        make().block(name, "Tanh()")


NAMES = sorted(name for name in vars(nn) if name[0].isupper())
values = st.sampled_from(
    ["0", "1", "2", "4", "-1", "0.5", "None", "True", "'relu'", "(2, 2)", "[]", "x", "1/0", "*3", "**{}", "dim=1"]
)
calls = st.recursive(
    values,
    lambda inner: st.builds("{}({})".format, st.sampled_from(NAMES), st.lists(inner, max_size=3).map(", ".join)),
    max_leaves=5,
)
noise = st.text("()[],.=*#:'\"\\ \t\r\0\x0c\ud800é1xL", max_size=3)
lines = st.one_of(calls, st.builds(lambda c, n, i: c[:i] + n + c[i:], calls, noise, st.integers(0, 20)), noise)


@settings(max_examples=400)
@given(st.lists(lines, min_size=1, max_size=3))
def test_generated_text_builds_or_names_a_line(lines):
    net, text = gl.Net((4, 4)), "\n".join(["Linear(4)", *lines])
    first = net.block("body", "Linear(4)")[0]
    before = snapshot(net)
    try:
        net.block("body", text)
    except gl.BlockError as error:
        assert 2 <= error.line <= len(text.replace("\r", "\n").split("\n"))
        assert str(error).startswith(f"block body, line {error.line}: ")
        assert snapshot(net) == before
    else:
        assert first in list(net.modules())
        assert gl.summary(net, timed=False).whole.shapes
