"""# 5. Layers

The layers between a network's matmuls do little arithmetic, so their time is the number of passes that they make over
memory. *Fusing* several steps into one kernel saves passes. You will need the tree reduction of lesson 3.
"""

import numpy as np

from gpulab.course import Budget, Exercise


def softmax(x: np.ndarray) -> np.ndarray:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


def far_from_zero(random: np.random.Generator, rows: int, d: int) -> dict[str, np.ndarray]:
    """Rows at which a bare exp overflows, and rows at which it gives nothing but zeros."""
    return {"x": (3 * random.standard_normal((rows, d)) + np.resize([200, -200, 0], (rows, 1))).astype(np.float32)}


def inverse_rms(x: np.ndarray) -> np.ndarray:
    return 1 / np.sqrt((x * x).mean(-1, keepdims=True) + 0.01)


def gated_norm_of(x: np.ndarray, gate: np.ndarray, weight: np.ndarray) -> np.ndarray:
    return x * inverse_rms(x) * weight * gate / (1 + np.exp(-gate))


def gradients_of(x: np.ndarray, gate: np.ndarray, weight: np.ndarray, grad_y: np.ndarray) -> dict[str, np.ndarray]:
    scale, s = inverse_rms(x), 1 / (1 + np.exp(-gate))
    u = grad_y * weight * gate * s
    return {
        "grad_x": scale * (u - x * scale**2 * (u * x).mean(-1, keepdims=True)),
        "grad_gate": grad_y * x * scale * weight * s * (1 + gate * (1 - s)),
        "grad_weight": grad_y * x * scale * gate * s,
    }


online_softmax = Exercise(
    "online_softmax",
    """Online softmax

    Softmax is `exp(x - top) / sum`, where `top` is the row's maximum, without which `exp` overflows, and `sum` adds up
    `exp(x - top)`. That looks like three passes: for the maximum, for the sum, and to write. The budget allows two.

    Keep a *running maximum*, and a sum that is relative to it. When the maximum rises from `old` to `top`, multiply the
    sum by the *rescale factor* `exp(old - top)`. Two threads' pairs are joined in the same way, so they can go through
    a tree. FlashAttention is built on this.

    Start the maximum at `LOWEST`: with `-INFINITY`, joining two empty pairs gives `exp(-inf + inf)`, which is NaN.
    """,
    starter="""
    #define THREADS 128
    layout(local_size_x = THREADS) in;
    input float x[rows][d];
    output float y[rows][d];
    groups rows;
    shared float tops[THREADS], sums[THREADS];
    const float LOWEST = -3e38;

    void main() {
      uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
      // 1. In one pass, find the maximum and the sum of this thread's columns.
      // 2. Join the threads' pairs.
      // 3. In a second pass, write y.
    }
    """,
    reference=softmax,
    inputs=far_from_zero,
    budget=Budget({"rows": 3, "d": 1024}, reads="2 * rows * d", writes="rows * d", per_thread=192),
    advice="Find the maximum and the sum in the same pass, keep them in variables, and join the pairs in a tree.",
)

gated_norm = Exercise(
    "gated_norm",
    """A fused layer

    Recurrent language models end their mixing layer with a gated RMSNorm:

        scale = 1 / sqrt(mean(x²) + 0.01)           one number for each row
        y     = x * scale * weight * silu(gate)     where silu(g) = g * sigmoid(g)

    As separate ops, each step would write a tensor for the next to read. Do it all in one kernel, which writes nothing
    but `y`. The reduction is best put in a function, since the next exercise needs it too.
    """,
    starter="""
    #include "math.glsl"  // for sigmoid
    #define THREADS 128
    layout(local_size_x = THREADS) in;
    input float x[rows][d], gate[rows][d], weight[d];
    output float y[rows][d];
    groups rows;
    shared float partial[THREADS];

    void main() {
      uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
      // 1. Find the row's scale, and let every thread know it.
      // 2. Write y.
    }
    """,
    reference=gated_norm_of,
    budget=Budget({"rows": 3, "d": 1024}, reads="4 * rows * d", writes="rows * d", per_thread=128),
    advice="One pass reads x for the scale. A second reads x, gate and weight, once each.",
)

gated_norm_backward = Exercise(
    "gated_norm_backward",
    """Its backward

    To train through the layer, a second kernel turns `grad_y`, the loss's gradient with respect to `y`, into those of
    the inputs. With `s = sigmoid(gate)` and `u = grad_y * weight * silu(gate)`:

        grad_x      = scale * (u - x * scale² * mean(u * x))
        grad_gate   = grad_y * x * scale * weight * s * (1 + gate * (1 - s))
        grad_weight = grad_y * x * scale * silu(gate)

    The second term of `grad_x` is there because every element of a row moves its `scale`. Write each row's share of
    `grad_weight`; gpulab adds the rows up.

    Forward saved nothing, so *recompute* `scale`. The budget allows two passes over the four inputs, so both means
    must come from the first. A `vec2` holds two floats, `.x` and `.y`, and adds as one.
    """,
    starter="""
    #include "math.glsl"
    #define THREADS 128
    layout(local_size_x = THREADS) in;
    input float x[rows][d], gate[rows][d], weight[d], grad_y[rows][d];
    output float grad_x[rows][d], grad_gate[rows][d], grad_weight[rows][d];
    groups rows;
    shared vec2 partial[THREADS];

    void main() {
      uint r = gl_WorkGroupID.x, t = gl_LocalInvocationID.x;
      // 1. Find the row's two means.
      // 2. Write the three gradients.
    }
    """,
    reference=gradients_of,
    budget=Budget({"rows": 3, "d": 1024}, reads="8 * rows * d", writes="3 * rows * d", per_thread=192),
    advice="Gather both sums in one pass, and in each pass read each input into a variable once.",
    afterwards="""
    # Once both pass, they are a layer. Here it learns a weight that it was not told, and the loss falls towards zero.
    layer = gl.differentiable(gated_norm, gated_norm_backward)
    x, gate, hidden = gl.randn(64, 32), gl.randn(64, 32), gl.randn(32)
    target = layer(x, gate, hidden)
    weight = gl.zeros(32, requires_grad=True)
    optimizer = gl.optim.Adam([weight], lr=0.1)
    for step in range(101):
        optimizer.zero_grad()
        loss = (layer(x, gate, weight) - target).square().mean()
        loss.backward()
        optimizer.step()
        if step % 25 == 0:
            print(f"step {step:3}: loss {loss.item():.5f}")
    """,
)
