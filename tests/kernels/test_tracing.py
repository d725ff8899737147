"""The expected costs are worked out by hand, or by the slow loops at the end of this file."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpulab as gl
from gpulab.kernels import trace
from gpulab.kernels.tracing import MemoryModel, costs, recording
from tests.kernels.sources import NAIVE, SAXPY, SCALE, TILED, TRANSPOSE


def workgroup_of(code, shared="", threads=32):
    """One workgroup, whose thread `t` runs the code on line 2."""
    head = f"layout(local_size_x = {threads}) in; input float x[n]; output float y[n]; groups 1; {shared}"
    return gl.Kernel(f"{head}\nvoid main() {{ uint t = thread; {code} }}")


def line_of(found, array, kind="read"):
    (line,) = (each for each in found.lines if (each.array, each.kind) == (array, kind))
    return line


def costs_of(found, array, kind="read"):
    line = line_of(found, array, kind)
    return line.requests, line.transactions, line.ideal


def test_three_transposes():
    naive = trace(gl.Kernel("input float x[r][c]; output float y[c][r];\ny[i] = x(column, row);"))
    assert (costs_of(naive, "x"), costs_of(naive, "y", "write")) == ((128, 4096, 512), (128, 512, 512))
    assert naive.verdict.startswith("Line 2 reads x in 32 transactions a subgroup where 4 would do")
    assert "256 bytes apart" in naive.verdict
    kernel = gl.Kernel(TRANSPOSE, "transpose")
    tiled, padded = trace(kernel), trace(kernel, PAD=1)
    assert (tiled.worst.line, tiled.worst.ways, tiled.conflicts, tiled.transactions) == (13, 32, 128 * 31, 1024)
    assert "32-way bank conflicts" in tiled.verdict
    assert tiled.verdict in repr(tiled)
    assert (padded.worst, padded.conflicts, padded.complete) == (None, 0, True)


def test_it_says_which_thread_touches_which_element_in_which_step():
    found = trace(gl.Kernel(TRANSPOSE), rows=40, columns=32)
    made = found.accesses
    for array, kind, step, element in [
        ("tile", "write", 0, lambda x, y: 32 * y + x),
        ("tile", "read", 1, lambda x, y: 32 * x + y),
        ("y", "write", 1, lambda x, y: 40 * y + x),
    ]:
        own = (made.line == found.lines.index(line_of(found, array, kind))) & (made.workgroup == 0)
        wanted = [(x + 32 * (y % 4), step, element(x, y)) for x in range(32) for y in range(32)]
        assert sorted(zip(made.thread[own], made.step[own], made.element[own], strict=True)) == sorted(wanted)
    assert (found.barriers, found.stores) == (1, {"x": 0, "y": 40 * 32})


def test_totals_show_what_tiling_saves():
    naive, tiled = (trace(gl.Kernel(source), m=16, n=16, k=16) for source in (NAIVE, TILED))
    assert (naive.loads, naive.rereads("a")) == ({"a": 4096, "b": 4096, "c": 0}, 16)
    assert (tiled.loads, tiled.rereads("a")) == ({"a": 512, "b": 512, "c": 0}, 2)
    assert (sum(tiled.shared_loads.values()), sum(tiled.shared_stores.values())) == (8192, 1024)
    most = {"loads": 4, "stores": 1, "atomics": 0, "shared_loads": 32, "shared_stores": 4, "shared_atomics": 0}
    assert tiled.most_by_a_thread == most


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("y[t] = x[7];", (1, 1, 1)),
        ("y[t] = x[t + 1];", (1, 5, 4)),
        ("y[t] = x[31 - t];", (1, 4, 4)),
        ("y[t] = x_vec4[t].x;", (1, 16, 4)),
        ("y[t] = dot(x_vec4[t], vec4(1));", (1, 16, 16)),
        ("store_y(t, dot(load4_x(4 * t), vec4(1)));", (1, 16, 16)),
        # Threads that skip a turn are not taken to be a turn behind the others.
        ("for (uint j = 0; j < 2; j++) if ((t + j) % 2 == 0) y[t] = x[32 * j + t / 2];", (2, 4, 4)),
        # Nor those that left an inner loop early.
        ("for (uint j = 0; j < 2; j++) { for (uint k = 0; k < t; k++) y[t] = 0; y[t] = x[32 * j + t]; }", (2, 8, 8)),
        ("for (uint j = 0; j < 2; j++) for (uint k = 0; k <= t / 16; k++) y[t] = x[t];", (4, 12, 12)),
        ("uint j = 0; do { if (t / 16 == j) continue; y[t] = x[t]; } while (++j < 2);", (2, 4, 4)),
        ("if (t < 16) y[t] = x[t]; else y[t] = x[t];", (2, 4, 4)),
    ],
)
def test_a_request_is_one_dynamic_instance_of_an_instruction(code, expected):
    found = trace(workgroup_of(code), n=256)
    assert costs_of(found, "x") == expected
    assert line_of(found, "x").line == 2


def test_calls_from_two_places_are_two_requests_and_threads_meet_again_after_a_return():
    functions = (
        "float get(uint j) { return x[j]; } void some(uint t) { while (true) { y[t] = 0; if (t-- == 0) return; } }"
    )
    found = trace(workgroup_of("some(t); y[t] = t < 16 ? get(t) : get(t); y[t] = get(t);", functions), n=32)
    assert costs_of(found, "x") == (3, 8, 8)


@pytest.mark.parametrize(
    ("shared", "value", "passes", "ideal", "ways"),
    [
        ("float s[64]", "s[0]", 1, 1, 1),
        ("float s[64]", "s[2 * t]", 2, 1, 2),
        ("float s[64]", "s[t / 16 * 32]", 2, 1, 2),
        ("float s[96]", "s[3 * t]", 1, 1, 1),
        ("vec2 s[32]", "length(s[t])", 2, 2, 1),
        ("vec4 s[32]", "length(s[t])", 4, 4, 1),
        ("vec4 s[64]", "length(s[2 * t])", 8, 4, 2),
        ("vec4 s[32]", "length(s[t % 8 * 4 + t / 8])", 16, 4, 4),  # as one phase it would have no conflict
        ("vec3 s[32]", "s[t].y", 4, 1, 4),
        ("Pair s[32]", "s[t].b", 2, 1, 2),
        ("Pair s[32]", "first(s[t])", 4, 2, 2),
    ],
)
def test_bank_conflicts(shared, value, passes, ideal, ways):
    declarations = f"struct Pair {{ float a, b; }}; shared {shared}; float first(Pair p) {{ return p.a; }}"
    line = line_of(trace(workgroup_of(f"y[t] = {value};", declarations), n=32), "s")
    assert (line.transactions, line.ideal, line.ways) == (passes, ideal, ways)


@pytest.mark.parametrize(("index", "strays"), [("t", False), ("t + 1", True), ("t - 1", True)])
def test_an_access_outside_its_array_is_pointed_out(index, strays):
    found = trace(workgroup_of(f"y[t] = x[{index}];"), n=32)
    assert ("Some accesses lie outside x" in repr(found)) == strays


def test_atomics_on_one_word_take_turns():
    found = trace(workgroup_of("y[t] = atomicAdd(s[t / 8], 1);", "shared uint s[4];"), n=32)
    assert (found.worst.ways, found.shared_atomics) == (8, {"s": 32})
    assert "update the same element" in found.verdict


def test_the_costs_are_those_of_the_stated_gpu():
    kernel = workgroup_of("y[t] = x[t] + s[2 * t];", "shared float s[256];", threads=80)
    wide = trace(kernel, n=80, subgroup_size=64, transaction_bytes=128)
    assert (costs_of(wide, "x"), costs_of(wide, "s")) == ((2, 3, 3), (2, 5, 3))
    assert trace(kernel, n=80, bank_bytes=8).conflicts == trace(kernel, n=80, subgroup_size=16).conflicts == 0
    assert trace(kernel, n=80, banks=16, subgroup_size=16).conflicts == 5


def test_plain_glsl_runs_on_copies():
    y = gl.ones(100)
    found = trace(gl.Kernel(SAXPY), x=gl.ones(100), y=y, a=2.0, n=100, threads=100)
    assert (found.loads, found.stores, y.sum().item()) == ({"x": 100, "y": 100}, {"x": 0, "y": 100}, 100)


def test_a_view_is_read_through_its_strides():
    kernel = gl.Kernel("input float x[r][c]; output float y[r][c]; y[i] = x[i];")
    assert costs_of(trace(kernel, gl.ones(32, 32).T), "x") == (32, 1024, 128)


def test_a_large_grid_is_sampled_even_beyond_the_devices_limit():
    kernel = gl.Kernel(
        "layout(local_size_x = 1) in; output float y[n]; groups 1000000, 1000; void main() { y[workgroup.y] = 1; }"
    )
    found = trace(kernel, n=1000)
    assert (found.accesses.element.tolist(), found.complete) == ([0, 500, 999], False)
    assert "Of the 1,000,000,000 workgroups" in repr(found)
    assert trace(kernel, n=1000, workgroups=[7_000_001, 2_000_000]).accesses.element.tolist() == [2, 7]


def test_a_full_log_ends_at_a_whole_request(monkeypatch):
    monkeypatch.setattr(recording, "MOST_ACCESSES", 32 * 10)
    code = "float s = t < 16 ? y[t] : 0; for (uint j = 0; j < 99; j++) s += x[32 * j + t]; y[t] = s;"
    found = trace(workgroup_of(code), n=32 * 99)
    assert costs_of(found, "x") == (9, 36, 36)
    assert "after its first 10 are left out" in found.left_out[0]


def test_a_workgroup_that_may_wait_for_earlier_ones_has_them_run():
    source = "layout(local_size_x = 1) in; inout coherent int seen[n]; groups n;"
    source += "void main() { seen[atomicAdd(seen[0], 1) + 1] = 1; }"
    found = trace(gl.Kernel(source), seen=gl.zeros(9, dtype=gl.int32), workgroups=5)
    assert found.accesses.workgroup.tolist() == [5, 5]
    assert 1 <= found.accesses.element[1] <= 6


def test_a_built_in_is_traced_on_its_own_data_and_runs_once():
    table, results = gl.arange(4096.0), []
    for index, transactions in [(gl.arange(64), 8), (gl.arange(64) * 64, 64)]:
        found = trace(lambda: results.append(table[index]))  # noqa: B023
        reads = [line for line in found.lines if found.loads[line.array] and line.kind == "read"]
        assert transactions in [line.transactions for line in reads]
        assert results.pop().tolist() == index.tolist()
    trace(table.add_, 1)
    assert table[:2].tolist() == [1, 2]


def test_a_kernel_inside_a_function_keeps_its_lines_constants_and_grid():
    head = "layout(local_size_x = 1) in; layout(constant_id = 1) const uint S = 1; input float x[n]; inout float y[n];"
    kernel = gl.Kernel(
        f"{head} groups 3, 70000;\nvoid main() {{ if (workgroup.x == 2) y[0] = x[S * workgroup.y % n]; }}"
    )
    found = trace(lambda: kernel(gl.ones(99), gl.ones(99), S=2), workgroups=3 * 7 + 2)
    assert (found.grid, found.accesses.element.tolist()) == ((3, 70000, 1), [14, 0])
    assert (found.lines[0].place, found.lines[0].text[:9]) == ("line 2", "void main")


def test_the_heaviest_dispatch_or_a_named_one():
    a = gl.randn(40, 40)
    found = trace(lambda: (a @ a).softmax(-1))
    assert (found.name, found.stores["c"], found.remarks[-1]) == (
        "matmul",
        1600,
        "The function also ran softmax; choose one with op=.",
    )
    named = trace(lambda: (a @ a).softmax(-1), op="softmax")
    assert {line.file for line in named.lines} <= {"norm/softmax.comp", "include/team.glsl"}
    assert "store4_y(" in line_of(named, "y", "write").text
    with pytest.raises(gl.ShaderError, match="ran no sort, only matmul"):
        trace(gl.matmul, a, a, op="sort")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"banks": 0}, "banks is a whole number from 1"),
        ({"subgroup_size": 2.5}, "subgroup_size is a whole number"),
        ({"workgroups": 99}, "numbered 0 to"),
        ({"workgroups": []}, "numbered 0 to"),
        ({"n": [1, 2]}, "is traced at one size"),
        ({"n": 0}, "nothing to trace"),
        ({"m": 3}, "has no argument m"),
    ],
)
def test_wrong_arguments(arguments, message):
    with pytest.raises((ValueError, gl.ShaderError), match=message):
        trace(gl.Kernel(SCALE), **arguments)


@settings(max_examples=150)
@given(
    st.dictionaries(st.tuples(st.integers(0, 2), st.integers(0, 63)), st.integers(0, 80), min_size=1, max_size=60),
    st.sampled_from([1, 2, 4, 8, 16]),
    st.builds(
        MemoryModel, st.just(64), st.sampled_from([4, 32, 128]), st.sampled_from([16, 32]), st.sampled_from([4, 8])
    ),
)
def test_costs_against_slow_loops(elements, width, model):
    request, lane = np.array(list(elements)).T
    request, byte = np.unique(request, return_inverse=True)[1], width * np.array(list(elements.values()))
    segments, words = defaultdict(set), defaultdict(set)
    lanes = model.banks * model.bank_bytes // max(width, model.bank_bytes)
    for number, thread, start in zip(request, lane, byte, strict=True):
        segments[number] |= {each // model.transaction_bytes for each in range(start, start + width)}
        words[number, thread // lanes] |= {each // model.bank_bytes for each in range(start, start + width)}
    passes = Counter()
    for (number, _), own in words.items():
        passes[number] += max(Counter(word % model.banks for word in own).values())
    found = costs.buffer_costs(model, request, byte, width)
    assert found.needed.tolist() == [len(segments[n]) for n in sorted(segments)]
    assert (found.ideal <= found.needed).all()
    assert costs.bank_costs(model, request, lane, byte, width, False).needed.tolist() == [
        passes[n] for n in sorted(passes)
    ]
