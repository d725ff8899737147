"""The table and the patterns: PyTorch's results, from the kernels that should give them."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers.integrations.moe  # noqa: F401  (it registers an op)
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import gpulab as gl
from gpulab.importing import aten, shortcuts
from gpulab.importing.program import steps_in
from tests.helpers import assert_close, recorded_steps
from tests.importing.architectures import check_same
from tests.importing.test_modules import Function


def learned(function, shapes, **members):
    """A model that applies a function to its parameters."""
    weights = nn.ParameterList([torch.randn(shape) for shape in shapes])
    theirs = Function(lambda self: function(self, *self.weights), weights=weights, **members).eval()
    return gl.from_torch(theirs), theirs


def ops_of(ours):
    return [step.op for step in steps_in(ours._gl_programs.prepare(ours, "__call__", (), {}).plan.program.body)]


def test_every_method_in_the_table_exists_on_both_sides():
    assert [name for name in aten.METHODS if not (hasattr(gl.Tensor, name) and hasattr(torch.ops.aten, name))] == []


def in_place(self, x):
    y = x * 2
    row = y[0]
    y[:, 1] = x[:, 0]
    y.view(-1)[2:4] *= 3
    z = y.t().reshape(-1).add_(1)  # a copy
    return row, y.relu_(), z, torch.zeros(3, 4).index_put_((torch.tensor([0, 0]),), x[:2], accumulate=True)


ROWS, IMAGE, LABELS = [(3, 4)], [(1, 4, 4, 4)], torch.tensor([1, 0, 3])
OPS = {
    "in place": (in_place, ROWS),
    "counts from data": (lambda _, x: (x[x > 0].mean(), x * (x > 0).sum().item(), torch.where(x > 0)), ROWS),
    "decomposed": (lambda _, x: (x.movedim(0, 1).tile(2), F.softshrink(x), torch.outer(x[0], x[1]), F.celu(x)), ROWS),
    "reductions": (lambda _, x: (x.max(1), x.std(0), x.var(False), x.norm(), x.sort(), x.topk(2), x.cumsum(1)), ROWS),
    "scalars": (lambda _, x: (2**x, 1 - x, torch.where(x > 0, 1.0, x), (x * 9).long() // 2 % 3, F.elu(x, 0.5)), ROWS),
    "losses": (lambda _, x: (F.smooth_l1_loss(x, -x, beta=0.5), F.cross_entropy(x, LABELS, label_smoothing=0.1)), ROWS),
    "volumes": (lambda _, x: (F.max_pool3d(x, (2, 3, 2), 2, 1), F.avg_pool3d(x, 3, 2, 1, True, False)), IMAGE),
    "volumes' places": (lambda _, x: F.max_pool3d(x, 2, return_indices=True), IMAGE),
    "volumes to a size": (lambda _, x: (F.adaptive_max_pool3d(x, 2), F.adaptive_avg_pool3d(x, (2, 3, 2))), IMAGE),
    "experts": (
        lambda _, x, w: torch.ops.transformers.grouped_mm_fallback(x, w, torch.tensor([1, 1, 3])),
        [(3, 4), (3, 4, 4)],
    ),
    "pooling": (lambda _, x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 1, 1), F.interpolate(x, (3, 5))), IMAGE),
}


@pytest.mark.parametrize("name", OPS)
def test_ops(name):
    check_same(*learned(*OPS[name]))


def test_a_recurrent_layer_stays_whole_at_any_length():
    theirs = nn.LSTM(4, 4, batch_first=True)
    ours = gl.from_torch(theirs, torch.randn(2, 3, 4))
    for length in (3, 4, 9):
        check_same(ours, theirs, (torch.randn(2, length, 4),))
    assert ours._gl_programs.exports == 2


def test_pytorchs_own_transformer_takes_masks():
    theirs = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    inputs = torch.randn(2, 5, 8), future(), future()[-3:-1]
    check_same(gl.from_torch(theirs, inputs), theirs, inputs)


def test_computed_weights_and_checkpoints():
    def checkpointed(self, x):
        return torch.utils.checkpoint.checkpoint(torch.sin, self.layer(x), use_reentrant=True)

    ours, theirs = learned(checkpointed, ROWS, layer=nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)))
    for _ in range(2):
        check_same(ours.train(), theirs.train())


def future(size=5):
    return torch.ones(size, size).triu(1).bool()


def with_a_buffer_and_layers(self, q, k, v):
    scores = (q @ k.transpose(-2, -1)) * (1 / math.sqrt(8))
    return self.dropout(self.softmax(scores.masked_fill(self.past[:, :, :5, :5] == 0, -math.inf))) @ v


def with_einsum(self, q, k, v):
    scores = torch.einsum("bhid,bhjd->bhij", q * 0.3, k) + torch.zeros(5, 5).masked_fill_(future(), -1e30)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1, torch.float32), v)


def with_batched_matmuls(self, q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 2, 5, 5) / 3
    scores = torch.where(~future(), scores, torch.tensor(torch.finfo().min))
    return torch.bmm(scores.view(4, 5, 5).softmax(2), v.flatten(0, 1))


def with_repeated_heads(self, q, k, v):
    k, v = k[:, :1].repeat_interleave(2, 1), v[:, :1, None].expand(2, 1, 2, 5, 8).reshape(2, 2, 5, 8)
    return F.scaled_dot_product_attention(q, k, v, ~future())


HEADS = [(2, 2, 5, 8)] * 3


def attending(function):
    past = nn.Buffer(torch.ones(1, 1, 9, 9).tril())
    return learned(function, HEADS, past=past, softmax=nn.Softmax(-1), dropout=nn.Dropout(0.5))


@pytest.mark.parametrize(
    "hide",
    [
        lambda scores, hidden: scores.masked_fill(hidden, -math.inf),
        lambda scores, hidden: scores + torch.zeros(hidden.shape).masked_fill(hidden, -math.inf),
    ],
)
@pytest.mark.parametrize("is_constant", [False, True])
def test_a_query_that_sees_no_key_is_nan_as_in_the_source(hide, is_constant):
    def attend(self, x, hidden):
        weights = hide(x @ x.mT, self.hidden if is_constant else hidden).softmax(-1)
        return weights @ x

    x, hidden = torch.randn(2, 5, 8), torch.tensor([[[False] * 3 + [True] * 2], [[True] * 5]])
    theirs = Function(attend, hidden=nn.Buffer(hidden))
    ours = gl.from_torch(theirs, (x, hidden))
    with recorded_steps() as steps:
        found = torch.as_tensor(ours(x, hidden))
    assert any("attention" in step.name for step in steps) and found[1].isnan().all()
    torch.testing.assert_close(found, theirs(x, hidden), equal_nan=True, atol=1e-4, rtol=1e-4)
    line = attend.__code__.co_firstlineno + 1
    blame = rf"comes from test_ops.py:{line}" if is_constant else rf"softmax made NaN.*\s+test_ops.py:{line}"
    with pytest.raises(gl.AnomalyError, match=blame), gl.detect_anomaly():
        ours(x, hidden).sum().item()


@pytest.mark.parametrize("function", [with_a_buffer_and_layers, with_einsum, with_batched_matmuls, with_repeated_heads])
def test_causal_attention_is_one_causal_kernel_however_it_is_spelled(function, monkeypatch):
    ours, theirs = attending(function)
    check_same(ours, theirs)
    given, plain = [], shortcuts.F.scaled_dot_product_attention
    monkeypatch.setattr(shortcuts.F, "scaled_dot_product_attention", lambda *args: given.append(args) or plain(*args))
    with recorded_steps() as steps:
        result = ours()
    ((_, k, _, mask, _, is_causal, *_),) = given
    assert mask is None and is_causal and len(steps) == 1 and result.requires_grad
    assert k.numel() == (80 if function is with_repeated_heads else 160)


def test_a_mask_follows_its_buffer_and_a_hook_sees_the_weights():
    ours, theirs = attending(with_a_buffer_and_layers)
    ours()
    for model in (ours, theirs):
        model.past[..., 0, 3] = 1
    check_same(ours, theirs)
    for model in (ours, theirs):
        model.softmax.register_forward_hook(lambda _, args, out: out * out)
    check_same(ours, theirs)


def test_attention_takes_a_learned_bias_and_is_left_alone_if_its_weights_are_used():
    def attend(self, q, k, v, bias):
        weights = ((q @ k.mT + bias) * 0.5).softmax(-1)
        return weights @ v, weights if self.tells else None

    for tells in (False, True):
        ours, theirs = learned(attend, [*HEADS, (2, 5, 5)], tells=tells)
        check_same(ours, theirs)
        assert ("softmax" in ops_of(ours)) == tells


def test_a_query_that_sees_no_key_attends_evenly_and_has_no_gradient():
    hidden = torch.tensor([False] * 3 + [True] * 2)
    hidden = hidden | hidden[:, None]
    check_same(*learned(lambda _, q, k, v: (q @ k.mT).masked_fill(hidden, -1e9).softmax(-1) @ v, HEADS))


def layer_norm(x, axis):
    mean = x.mean(axis, keepdim=True)
    return (x - mean) / ((x - mean).pow(2).mean(axis, keepdim=True) + 1e-3).sqrt()


def rope(self, x):
    angles = (torch.arange(4.0)[:, None] * torch.tensor([1, 0.1])).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 2:], x[..., :2]], -1) * angles.sin()


AFFINE = [(3, 4), (4,), (4,)]
SPELLINGS = {
    "gelu by tanh": (lambda _, x: 0.5 * x * (1 + torch.tanh(0.7978845608 * x * (1 + 0.044715 * x * x))), ROWS, "gelu"),
    "gelu by erf": (lambda _, x: x * (1 + torch.erf(x / math.sqrt(2))) / 2, ROWS, "gelu"),
    "rms norm": (
        lambda _, x, w, b: w * (x * torch.rsqrt(x.pow(2).mean(-1, True) + 1e-2)).to(w.dtype),
        AFFINE,
        "rms_norm",
    ),
    "layer norm": (lambda _, x, w, b: layer_norm(x, 1) * w + b, AFFINE, "layer_norm"),
    "channel norm": (lambda _, x: layer_norm(x, 1), IMAGE, "layer_norm"),
    "addmm": (lambda _, x, w, b: torch.addmm(b, x, w), [(3, 4), (4, 4), (4,)], "linear"),
    "matmul and bias": (lambda _, x, w, b: b + x @ w.T, [(3, 4), (4, 4), (4,)], "linear"),
    "nll of log-softmax": (lambda _, x: F.nll_loss(x.log_softmax(-1), LABELS), ROWS, "cross_entropy"),
    "gathered label": (lambda _, x: x.log_softmax(1).gather(1, LABELS[:, None]), ROWS, "cross_entropy"),
    "indexed label": (lambda _, x: x.log_softmax(1)[torch.arange(3), LABELS - 4], ROWS, "cross_entropy"),
    "swiglu": (lambda _, x, w, b: x * x.sigmoid() * w, AFFINE, "swiglu"),
    "rope": (rope, IMAGE, "rotary"),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_formula_reaches_its_kernel(name):
    function, shapes, op = SPELLINGS[name]
    ours, theirs = learned(function, shapes)
    check_same(ours, theirs)
    assert op in (found := ops_of(ours)) and not {"matmul", "mean", "log_softmax", "tanh", "erf", "cat"}.intersection(
        found
    )
    assert op == "cross_entropy" or "add" not in found


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x * torch.sigmoid(1.702 * x),
        lambda _, x: x / (x.pow(2).mean(-1, True).sqrt() + 1e-6),
        lambda _, x: x * torch.rsqrt(x.pow(2).mean(-1, True).detach() + 1e-2),
        lambda _, x: (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 1e-5).sqrt(),
    ],
)
def test_a_formula_that_is_only_nearly_ours_is_left_alone(function):
    ours, theirs = learned(function, ROWS)
    assert_close(ours(), theirs())
    assert not {"silu", "gelu", "rms_norm", "layer_norm"}.intersection(ops_of(ours))


MOVES = [
    lambda a, b: a.t(),
    lambda a, b: a.clone(),
    lambda a, b: a.contiguous(),
    lambda a, b: a.reshape(-1).reshape(3, 3),
    lambda a, b: a + b,
    lambda a, b: torch.cat([a]),
    lambda a, b: torch.ones(3, 3).tril(),
    lambda a, b: a.mul_(2),
    lambda a, b: a.add_(b.clone()),
    lambda a, b: (a[0].zero_(), a)[1],
    lambda a, b: (a[:, 1].copy_(b[2].clone()), b)[1],
]


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from(MOVES), st.integers(0, 9), st.integers(0, 9), st.booleans()), max_size=7))
def test_any_mix_of_views_constants_and_changes_in_place_across_layers(moves):
    def run(self, x):
        made = [x * 1, self.table * 1]
        for (move, a, b, is_in_a_layer), layer in zip(moves, self.layers, strict=True):
            made.append((layer if is_in_a_layer else move)(made[-1 - a % len(made)], made[b % len(made)]))
        return made[1], made[-1], made[len(made) // 2]

    layers = nn.ModuleList(Function(lambda _, a, b, move=move: move(a, b)) for move, *_ in moves)
    ours, theirs = learned(run, [(3, 3)], layers=layers, table=nn.Buffer(torch.randn(3, 3)))
    for _ in range(2):  # the second call takes its constants from the first
        check_same(ours, theirs)
