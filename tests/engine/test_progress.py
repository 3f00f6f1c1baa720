"""What the log says while a run trains."""

import logging
from types import SimpleNamespace

import pytest
from detectron2.utils.events import EventStorage

from repadapter_d2.config.defaults import default_config
from repadapter_d2.engine import time_left
from repadapter_d2.engine.hooks import ProgressHook
from repadapter_d2.planner.cost import Cache, CachedWork, TrainingCost
from repadapter_d2.planner.deadline import Deadline, PeriodicCost


@pytest.mark.parametrize(
    "loading_seconds, messages",
    [
        ([0.5] * 100, 1),
        ([0.2] * 100, 0),
        ([0.9] * 20 + [0.1] * 80, 0),  # The workers' start and the first reads are always slow.
    ],
)
def test_waiting_for_data_is_reported_once(tmp_path, caplog, loading_seconds, messages):
    hook = ProgressHook(tmp_path / "metrics.json", SimpleNamespace(seconds=lambda: 0))
    with EventStorage() as storage, caplog.at_level(logging.INFO, "repadapter_d2"):
        hook.trainer = trainer = SimpleNamespace(
            cfg=default_config(),
            storage=storage,
            start_iter=0,
            max_iter=len(loading_seconds),
            checkpoint_is_due=lambda step: False,
        )
        hook.before_train()
        for step, seconds in enumerate(loading_seconds):
            trainer.iter = storage.iter = step
            storage.put_scalars(time=1.0, data_time=seconds, total_loss=1.0, lr=0.1)
            hook.after_step()
        hook.after_train()
    assert caplog.text.count("waits for data") == messages
    assert caplog.text.count("for 50% of the time. Raise DATALOADER.NUM_WORKERS") == messages


def estimates_of_time_left(monkeypatch, deadline, step_seconds, pause_seconds):
    """Run through steps and their pauses on a fake clock, and return the estimate after each."""
    now, estimates = 0, []
    monkeypatch.setattr(time_left, "monotonic", lambda: now)
    hook = time_left.TimeLeft(SimpleNamespace(deadline=deadline))
    with EventStorage() as storage:
        hook.trainer = SimpleNamespace(storage=storage, start_iter=0, max_iter=len(step_seconds))
        hook.before_train()
        for step, seconds in enumerate(step_seconds):
            hook.trainer.iter = storage.iter = step
            storage.put_scalar("time", seconds)
            now += seconds + pause_seconds[step]
            estimates.append(hook.seconds())
    return estimates


@pytest.mark.parametrize("slowdown", [1, 2.5])
def test_the_time_left_foresees_cached_features_and_the_second_phase(monkeypatch, slowdown):
    features = Cache(CachedWork(seconds=2, bytes=1), megabytes=1, images=50)
    cost = TrainingCost(1, 7, frozen_steps=200, features=features)
    deadline = Deadline(0, 0, 1000, cost, [PeriodicCost(10, (100, 0))])
    steps = [slowdown * seconds for seconds in [3] * 50 + [1] * 150 + [7] * 100]
    pauses = ([0] * 99 + [slowdown * 10]) * 3
    true = [sum(steps[done:]) + sum(pauses[done:]) for done in range(1, 300)]
    assert estimates_of_time_left(monkeypatch, deadline, steps, pauses)[:-1] == pytest.approx(true)


def test_without_a_time_budget_the_time_left_counts_validations_too(monkeypatch):
    estimates = estimates_of_time_left(monkeypatch, None, [1] * 30, ([0] * 9 + [5]) * 3)
    assert [estimates[9], estimates[19]] == [30, 15]
