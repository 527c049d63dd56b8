"""A plan gives what its planner would, for any sizes, or else says that it has not seen their path."""

import contextlib
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from segred._core.plan import MISS, Plan
from segred._core.tracing import Trace, ceil_div, common_power_of_two, maximum, minimum

STEPS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a * 4,
    lambda a, b: 6 * b // 2,
    lambda a, b: a // 4,
    lambda a, b: a % 4,
    lambda a, b: a // b if b else 0,
    lambda a, b: a & -4 | b,
    lambda a, b: -a >> 1,
    lambda a, b: (a + 0).bit_length(),
    lambda a, b: a if a == b else 1,
    lambda a, b: a * 4 if a * 4 == a else b,
    lambda a, b: b if a < b else 3,
    lambda a, b: int(a % 3),
    lambda a, b: ceil_div(a, 8),
    lambda a, b: common_power_of_two(8, a, b),
    minimum,
    maximum,
]


def traced(plan, planner, *sizes):
    with Trace(plan.constants) as trace:
        result = trace.finish(planner(*itertools.starmap(trace.argument, enumerate(sizes))))
    return plan.extended(trace), result


@settings(max_examples=150)
@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), min_size=1, max_size=8),
    st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=8, max_size=20),
)
def test_a_plan_agrees_with_its_planner(program, calls):
    def planner(*values):
        for step, first, second in program:
            values += (step(values[first % len(values)], values[second % len(values)]),)
        return values

    plan = Plan(2)
    for sizes in calls:
        if plan.run(*sizes) is MISS:
            plan, first_result = traced(plan, planner, *sizes)
            assert first_result == planner(*sizes)
    assert [plan.run(*sizes) for sizes in calls] == [planner(*sizes) for sizes in calls]


def test_sizes_that_take_one_path_need_one_trace():
    plan, _ = traced(Plan(1), lambda rows: (ceil_div(rows, 256), rows > 256), 1000)
    assert [plan.run(rows) for rows in (257, 10**9, 256)] == [(2, True), (3906250, True), MISS]


def test_a_plan_keeps_only_its_latest_paths():
    plan = Plan(1)
    for size in range(200):
        plan, _ = traced(plan, int, size)
    assert [plan.run(size) for size in (0, 190, 199)] == [MISS, 190, 199]
    assert len(plan.source.splitlines()) < 200


def test_a_size_cannot_slip_into_a_key():
    with pytest.raises(TypeError, match="unhashable"):
        traced(Plan(1), hash, 3)


def test_paths_may_part_within_a_block():
    def planner(size):
        size.trace.enter(size.trace.call(contextlib.nullcontext))
        result = size.trace.call(abs, size * 2 if size > 1 else size - 5)
        size.trace.leave()
        return size.trace.call(str, result)

    plan = traced(traced(Plan(1), planner, 0)[0], planner, 3)[0]
    assert [plan.run(size) for size in (0, 1, 2, 3)] == ["5", "4", "4", "6"]
