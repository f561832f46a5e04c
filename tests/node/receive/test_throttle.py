from types import SimpleNamespace

import pytest

from monai_conformal.node.receive import throttle


@pytest.mark.parametrize(
    ("is_contended", "quiet_seconds", "on_disk", "delays"),
    [
        (True, 5, 0, [0.3, 0.6, 0.9, 1, 1]),
        (True, 2, 0, [0.3, 0.5, 0.5, 0.5, 0.5]),
        (True, 5, 0.5, [0] * 5),
        (False, 5, 0, []),
    ],
)
def test_senders_queue_behind_each_other_for_a_bounded_time(monkeypatch, is_contended, quiet_seconds, on_disk, delays):
    slept = []
    clock = SimpleNamespace(now=0, used=0, sleep=slept.append)
    clock.monotonic, clock.thread_time = lambda: clock.now, lambda: clock.used
    monkeypatch.setattr(throttle, "time", clock)
    throttled = throttle.Throttle(lambda: is_contended, quiet_seconds)
    for _ in range(5):
        with throttled.storing():
            clock.used += 0.1
            clock.now += 0.1 + on_disk
    assert slept == pytest.approx(delays)
