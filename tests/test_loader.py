"""The loader's worker processes."""

import os
import signal

import pytest

from fairseq_tpu.feeding import loader


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_spares_workers_that_are_still_starting(monkeypatch, number):
    prepare = loader._leave_signals_to_parent

    def signalled_first(worker):
        os.kill(os.getpid(), number)
        prepare(worker)

    monkeypatch.setattr(loader, "_leave_signals_to_parent", signalled_first)
    assert list(loader.Loader(str, range(3), workers=2)) == ["0", "1", "2"]
    assert number not in signal.pthread_sigmask(signal.SIG_BLOCK, [])
