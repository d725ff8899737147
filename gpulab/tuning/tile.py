"""The record of how a kernel's work is shared out, in the terms of a GEMM: C[M, N] = A[M, K] B[K, N]."""

from __future__ import annotations

from typing import Any, NamedTuple

from gpulab.runtime.vulkan.adapters import DeviceInfo


class Tile(NamedTuple):
    """A workgroup computes m x n results, and takes k terms of their sums at a time. Each kernel says what those are.

    Its threads have a `thread` tile each or, on cooperative matrices, its subgroups have a `subgroup` tile each.
    """

    m: int
    n: int
    k: int = 1
    thread: tuple[int, int] | None = None
    subgroup: tuple[int, int] | None = None
    slices: int = 1  # sliced-K: sets of threads with the same results, which share out the terms
    stages: int = 1  # of shared memory; two is double buffering
    split_k: int = 1  # workgroups with the same results, whose partial sums a second dispatch adds
    options: tuple[tuple[str, int], ...] = ()  # further defines, particular to a kernel
    listed_subgroup: tuple[int, int] | None = None  # if `subgroup` has been narrowed to fit a device

    def having(self, **options: int) -> Tile:
        return self._replace(options=tuple(sorted((dict(self.options) | options).items())))

    def narrowed(self, info: DeviceInfo) -> Tile | None:
        """The same tile on twice the subgroups, which halves a thread's registers. None if it cannot be halved."""
        if self.subgroup is None:
            return None
        m, n = self.subgroup
        least_m, least_n, _ = info.matrix_shape("float16") or (m, n, 0)
        halves = [(m // 2, n)] * (m % (2 * least_m) == 0) + [(m, n // 2)] * (n % (2 * least_n) == 0)
        squarest = min(halves, key=sum, default=None)
        return squarest and self._replace(subgroup=squarest, listed_subgroup=self.listed_subgroup or self.subgroup)

    def as_listed(self) -> Tile:
        """Without split-K, and without what a device may change: the stages and the narrowing."""
        return self._replace(split_k=1, stages=1, subgroup=self.listed_subgroup or self.subgroup, listed_subgroup=None)

    def option(self, name: str, default: int = 0) -> int:
        return dict(self.options).get(name, default)

    @property
    def inner(self) -> tuple[int, int]:
        """The thread tile or the subgroup tile."""
        return self.thread or self.subgroup or (1, 1)

    def threads(self, info: DeviceInfo) -> int:
        owners = self.m // self.inner[0] * (self.n // self.inner[1]) * self.slices
        return owners * info.subgroup_size if self.subgroup else owners

    def defines(self, info: DeviceInfo) -> dict[str, Any]:
        owner = "SUBGROUP" if self.subgroup else "THREAD"
        sizes = {"TILE_M": self.m, "TILE_N": self.n, "TILE_K": self.k}
        sizes |= {f"{owner}_M": self.inner[0], f"{owner}_N": self.inner[1]}
        return {
            "THREADS": self.threads(info),
            **sizes,
            "SLICES": self.slices,
            "STAGES": self.stages,
            **dict(self.options),
            **({"ROLLED": True, "PIPELINED": False} if info.has_few_registers else {}),
            **({"ROLLED": True} if self.thread and "NVK" in info.driver else {}),  # it hoists loads until they spill
        }

    def __str__(self) -> str:
        words = [
            f"{self.m}x{self.n}x{self.k}",
            f"{'subgroup' if self.subgroup else 'thread'} {'x'.join(map(str, self.inner))}",
        ]
        counts = {"slices": self.slices, "stages": self.stages, "split-K": self.split_k}
        words += [f"{name} {count}" for name, count in counts.items() if count > 1]
        return ", ".join(words + [name.lower() + f" {value}" * (value is not True) for name, value in self.options])
