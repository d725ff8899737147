"""Views, joins, creation and changes in place."""

from typing import Any

from gpulab.bench.case import Case, normal

CUBE, LARGE = normal(4, 6, 5), normal(64, 512, 1024)


def cube(name: str, run: Any, timed: bool = False) -> Case:
    return Case(name, run, [CUBE], [LARGE] if timed else None)


def assign_slices(lib: Any, x: Any, row: Any) -> Any:
    out = x * 1
    earlier_view = out[1]
    out[1:3, ::2] = row
    out[0] += x[3] * 2
    out.transpose(0, 2)[4].mul_(x[:, :, 0].T)
    return out, earlier_view * 3


def shift_in_place(lib: Any, x: Any) -> Any:
    out = x * 1
    out[1:] += out[:-1] * 1
    return out


def fill_plain_tensor(lib: Any, x: Any) -> Any:
    out = lib.zeros_like(x)
    out[:, 2] = x[:, 0] ** 2
    return out


CASES = [
    cube("reshape", lambda lib, x: (lib.reshape(x, (-1, 10)), x.transpose(0, 1).reshape(8, 15), x.view(24, 5))),
    cube("flatten", lambda lib, x: lib.flatten(x.mT, 1)),
    cube("unflatten", lambda lib, x: lib.unflatten(x, 1, (2, -1))),
    cube("squeeze", lambda lib, x: lib.squeeze(x[:, :1])),
    cube("unsqueeze", lambda lib, x: lib.unsqueeze(x, -2)),
    cube("transpose", lambda lib, x: lib.transpose(x, 1, 2).contiguous(), timed=True),
    cube("permute", lambda lib, x: lib.permute(x, (1, 0, 2)).contiguous(), timed=True),
    cube("movedim", lambda lib, x: lib.movedim(x, 0, -1)),
    cube("expand", lambda lib, x: x[:, :1].expand(2, -1, 3, 5)),
    cube("narrow", lambda lib, x: lib.narrow(x, 1, -4, 3)),
    cube("narrow/subscripts", lambda lib, x: (x[1], x[..., 1::2], x[None, -1, 2:100, None], x[3, 2, 1])),
    cube("split", lambda lib, x: lib.split(x, [1, 3, 2], 1)[::2]),
    cube("chunk", lambda lib, x: lib.chunk(x, 2, -1)),
    cube("unbind", lambda lib, x: lib.unbind(x, 1)),
    cube("cat", lambda lib, x: lib.cat([x, x[:, :2] * 2], 1), timed=True),
    cube("stack", lambda lib, x: lib.stack([x, -x], -1), timed=True),
    cube("repeat_interleave", lambda lib, x: (lib.repeat_interleave(x, 2, 1), x.repeat(2, 1, 1, 3))),
    cube("tril", lambda lib, x: lib.tril(x, -1), timed=True),
    cube("triu", lambda lib, x: lib.triu(x, 1), timed=True),
    Case("copy_/slices", assign_slices, [CUBE, normal(5)]),
    cube("copy_/overlapping", shift_in_place),
    cube("zeros_like", fill_plain_tensor),
    cube("ones_like", lambda lib, x: lib.ones_like(x), timed=True),
    cube("full_like", lambda lib, x: lib.full_like(x, 2.5)),
    cube("zeros", lambda lib, x: lib.zeros(3, 5)),
    cube("ones", lambda lib, x: lib.ones((3, 5), dtype=lib.int32)),
    cube("full", lambda lib, x: (lib.full((3, 5), 7), lib.full((5,), True))),
    cube("arange", lambda lib, x: (lib.arange(7), lib.arange(9, -4, -3), lib.arange(0.5, 2, 0.25))),
    cube("linspace", lambda lib, x: lib.linspace(-1, 2, 7)),
    cube("eye", lambda lib, x: lib.eye(5, 7)),
]
