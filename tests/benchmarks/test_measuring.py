"""The benchmarks' timer."""

from types import SimpleNamespace

import pytest

from harness import measuring


def test_timer_alternates_blocks_and_excludes_warmup_calls(monkeypatch):
    clock, call_order = SimpleNamespace(now_s=0.0), []
    monkeypatch.setattr(measuring, "time", SimpleNamespace(perf_counter=lambda: clock.now_s, sleep=lambda _: None))

    def simulate_call(name, duration_s):
        clock.now_s += duration_s if call_order[-1:] == [name] else 9  # slow after any other call
        call_order.append(name)

    calls = {"a": lambda: simulate_call("a", 0.002), "b": lambda: simulate_call("b", 0.005)}
    timings = measuring.time_interleaved_calls(calls, 20)
    assert (timings["a"]["p99"], timings["b"]["p50"], timings["a"]["first"]) == pytest.approx((2, 5, 9000))
    assert "".join(call_order) == "ab" + ("a" * 12 + "b" * 12) * 2
