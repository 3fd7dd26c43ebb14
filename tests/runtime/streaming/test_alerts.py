"""Score smoothing, alerts and events."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ecam.streaming.alerts import AlertTracker


class ScoredFrame(NamedTuple):
    time_s: float
    score: float | None
    has_lesion: bool


def create_tracker():
    return AlertTracker(threshold=0.5, smoothing_s=0.5)


def collect_ended_events(tracker, timed_scores):
    """Add each (time_s, score) to `tracker`, and return the events that those frames end."""
    events = []
    for time_s, score in timed_scores:
        smoothed_score, ended_event = tracker.add_score(time_s, score)
        assert (smoothed_score is None) == (score is None)
        if ended_event:
            events.append(ended_event)
    return events


def simulate_events(compute_score, frame_rate, duration_s=12):
    """Return all events of a video whose score at each time is `compute_score(time_s)`."""
    tracker = create_tracker()
    times_s = [frame_index / frame_rate for frame_index in range(duration_s * frame_rate)]
    events = collect_ended_events(tracker, [(time_s, compute_score(time_s)) for time_s in times_s])
    final_event = tracker.end_event()
    return [*events, final_event] if final_event else events


@pytest.mark.parametrize("frame_rate", [5, 25, 60])
def test_event_does_not_depend_on_frame_rate(frame_rate):
    (event,) = simulate_events(lambda time_s: 0.95 - abs(time_s - 4) / 20 if 3 <= time_s < 6 else 0.05, frame_rate)
    assert (event.start_s, event.end_s, event.peak_s, event.peak_score) == pytest.approx((3, 6, 4, 0.95), abs=0.21)


def test_single_frame_spikes_start_no_event():
    assert not simulate_events(lambda time_s: 1.0 if time_s in (0, 5) else 0.1, 25)


def test_oscillation_around_threshold_does_not_split_event():
    assert len(simulate_events(lambda time_s: 0.5 + 0.07 * np.sin(2 * time_s), 25)) == 1


def test_short_unassessed_interval_does_not_end_event():
    assert len(simulate_events(lambda time_s: None if 4 < time_s < 4.5 else 0.9, 25)) == 1


def test_long_unassessed_interval_ends_event():
    first, second = simulate_events(lambda time_s: None if 4 < time_s < 7 else 0.9, 25)
    assert (first.end_s, second.start_s) == (4, 7)


@st.composite
def generate_recordings(draw):
    """Generate scored frames at an irregular rate, and the number of lesions in them.

    Each lesion is followed by healthy tissue, or by frames that are not assessed.
    """
    rng, lesion_count = draw(st.randoms(use_true_random=True)), draw(st.integers(1, 4))
    frames, time_s = [], 0.0
    for _ in range(lesion_count):
        is_followed_by_unassessed = draw(st.booleans())
        for has_lesion in (True, False):
            end_s = time_s + draw(st.floats(2, 5))
            while time_s < end_s:
                score = rng.uniform(0.6, 1) if has_lesion else rng.uniform(0, 0.3)
                is_unassessed = rng.random() < 0.1 or (is_followed_by_unassessed and not has_lesion)
                frames.append(ScoredFrame(time_s, None if is_unassessed else score, has_lesion))
                time_s += rng.uniform(0.01, 0.15)
    return frames, lesion_count


@given(generate_recordings())
def test_each_lesion_produces_one_event_with_its_interval_and_peak(recording):
    frames, lesion_count = recording
    tracker = create_tracker()
    events = collect_ended_events(tracker, [(frame.time_s, frame.score) for frame in frames])
    runs = itertools.groupby(frames, lambda frame: frame.has_lesion)
    lesion_runs = [list(run) for has_lesion, run in runs if has_lesion]
    assert len(events) == len(lesion_runs) == lesion_count
    assert tracker.end_event() is None
    for event, lesion_run in zip(events, lesion_runs, strict=True):
        assessed_frames = [frame for frame in lesion_run if frame.score is not None]
        assert (event.start_s, event.end_s) == (assessed_frames[0].time_s, assessed_frames[-1].time_s)
        assert (event.peak_score, event.peak_s) == max((frame.score, frame.time_s) for frame in assessed_frames)


@given(st.lists(st.tuples(st.floats(0.001, 2), st.none() | st.floats(0, 1)), max_size=80))
def test_events_are_ordered_and_final_lesion_is_reported_after_arbitrary_scores(initial_intervals_and_scores):
    lesion, healthy_tissue = [(0.2, 0.9)] * 15, [(0.2, 0.0)] * 15
    intervals_s, scores = zip(*initial_intervals_and_scores, *lesion, *healthy_tissue, strict=True)
    events = collect_ended_events(create_tracker(), zip(itertools.accumulate(intervals_s), scores, strict=True))
    assert events
    assert all(event.start_s <= event.peak_s <= event.end_s for event in events)
    assert all(earlier.end_s < later.start_s for earlier, later in itertools.pairwise(events))
