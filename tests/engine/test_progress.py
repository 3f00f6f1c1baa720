"""What the log says while a run trains."""

import logging
from types import SimpleNamespace

import pytest
from detectron2.utils.events import EventStorage

from repadapter_d2.config.defaults import default_config
from repadapter_d2.engine.hooks import ProgressHook


@pytest.mark.parametrize(
    "loading_seconds, messages",
    [
        ([0.5] * 100, 1),
        ([0.2] * 100, 0),
        ([0.9] * 20 + [0.1] * 80, 0),  # The workers' start and the first reads are always slow.
    ],
)
def test_waiting_for_data_is_reported_once(tmp_path, caplog, loading_seconds, messages):
    hook = ProgressHook(tmp_path / "metrics.json")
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
