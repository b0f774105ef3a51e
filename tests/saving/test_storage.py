"""fairseq's naming and pruning, and the choice of a checkpoint, on a disk and in memory."""

import contextlib
import os
import subprocess
import sys
import uuid
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.dataclass.configs import CheckpointConfig
from hypothesis import example, given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from fairseq_tpu.errors import UsageError
from fairseq_tpu.saving import contents, lock, recovery, storage
from fairseq_tpu.saving.catalog import Header, Saved
from fairseq_tpu.saving.writer import IteratorPosition, Writer, in_background


@pytest.fixture(params=["memory", "disk"])
def folder(request, tmp_path):
    path = f"memory://{tmp_path.name}" if request.param == "memory" else str(tmp_path / "a [b] #c?")
    storage.make_folder(path)
    return path


def config(folder, **flags):
    return OmegaConf.structured(CheckpointConfig(save_dir=folder, **flags))


def damage(path):
    storage.write(path, lambda file: file.write(b"PK\x03\x04"))


@contextlib.contextmanager
def saving():
    """Yields `save(cfg, history, val_loss)`: fairseq's own, through our writer. Epochs are of 7."""
    through = storage.through_storage(checkpoint_utils.PathManager)
    stock = in_background(checkpoint_utils.save_checkpoint)

    def save(cfg, history, val_loss):
        state = {"extra_state": {}, "optimizer_history": [{"num_updates": n} for n in history]}
        trainer = SimpleNamespace(
            writer=Writer(lock.Lock()),
            stopper=SimpleNamespace(without_heartbeat=contextlib.nullcontext),
            checkpoint_suffix="",
            should_save_checkpoint_on_current_rank=True,
            consolidate_optimizer=lambda: None,
            get_num_updates=lambda: history[-1],
            snapshot=lambda: state,
        )
        stock(
            cfg,
            trainer,
            IteratorPosition((history[-1] + 6) // 7, history[-1] % 7 == 0, {}),
            val_loss,
        )
        trainer.writer.wait()

    with mock.patch.multiple(checkpoint_utils, PathManager=through, save_checkpoint=stock):
        yield save


def test_a_name_appears_only_when_complete(folder):
    path = f"{folder}/file"

    def old(file):
        file.write(b"old")
        assert not storage.exists(path)

    def failing(file):
        file.write(b"ne")
        raise OSError("full")

    storage.write(path, old)
    with pytest.raises(OSError, match="full"):
        storage.write(path, failing)
    with open(storage.local_path(path), "rb") as file:
        assert file.read() == b"old"
    assert storage.names_in(folder) == ["file"]


def test_saving_pruning_and_falling_back(folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    cfg = config(
        folder, save_interval_updates=1, keep_interval_updates=2, no_epoch_checkpoints=True
    )
    with saving() as save:
        for updates in range(1, 12):
            save(cfg, [updates], abs(updates - 3.0))
    kept = ["checkpoint_2_10.pt", "checkpoint_2_11.pt", "checkpoint_best.pt", "checkpoint_last.pt"]
    assert sorted(storage.names_in(folder)) == kept
    assert "memory:" not in storage.names_in(".")
    assert torch.load(storage.local_path(f"{folder}/{kept[2]}"))["optimizer_history"] == [
        {"num_updates": 3}
    ]

    def chosen(**flags):
        return recovery.choose_start(config(folder, **flags), "", "digest").path

    for damaged, fallback in [
        (None, kept[3]),
        (kept[3], kept[1]),
        (kept[1], kept[0]),
        (kept[0], kept[2]),
    ]:
        if damaged:
            damage(f"{folder}/{damaged}")
        assert chosen() == f"{folder}/{fallback}"
    storage.remove(f"{folder}/{kept[3]}")
    assert chosen() == f"{folder}/{kept[2]}"
    with pytest.raises(UsageError, match="does not exist"):
        chosen(restore_file=f"{folder}/mistyped.pt")
    with pytest.raises(UsageError, match="is damaged; copy it again"):
        chosen(restore_file=f"{folder}/{kept[0]}")


_FLAGS = st.fixed_dictionaries(
    {
        "no_last_checkpoints": st.booleans(),
        "no_epoch_checkpoints": st.booleans(),
        "save_interval_updates": st.sampled_from([0, 2, 5]),
        "keep_interval_updates": st.sampled_from([-1, 1]),
        "keep_last_epochs": st.sampled_from([-1, 1]),
        "keep_best_checkpoints": st.sampled_from([-1, 2]),
        "finetune_from_model": st.sampled_from([None, "pretrained"]),
    }
)
_HARM = st.lists(
    st.tuples(st.integers(0, 9), st.sampled_from([storage.remove, damage])), max_size=3
)
_STALE_LAST = {"no_last_checkpoints": True, "save_interval_updates": 2}


@settings(max_examples=150)
@given(st.lists(st.tuples(_FLAGS, st.integers(1, 12), st.booleans(), _HARM), max_size=5))
@example([(_STALE_LAST, 3, True, []), (_STALE_LAST, 9, False, [])])
def test_a_run_resumes_from_the_newest_good_file(runs):
    folder, history = f"memory://{uuid.uuid4().hex}", []

    def loaded():
        """What torch makes of each file."""
        found = {}
        for name in storage.names_in(folder):
            with contextlib.suppress(RuntimeError):
                state = torch.load(storage.local_path(f"{folder}/{name}"))
                found[f"{folder}/{name}"] = [x["num_updates"] for x in state["optimizer_history"]]
        return found

    with saving() as save:
        for flags, length, signalled, harms in runs:
            cfg, began = config(folder, **flags), history[-1] if history else 0
            for update in range(began + 1, began + length + 1):
                if update % 7 == 0 or update % (cfg.save_interval_updates or 999) == 0:
                    save(cfg, [*history, update], float(update % 4))
            if signalled:
                save(config(folder, no_epoch_checkpoints=True), [*history, update], None)
            for place, harm in harms:
                if names := storage.names_in(folder):
                    harm(f"{folder}/{sorted(names)[place % len(names)]}")
            if not (good := loaded()):
                return
            start = recovery.choose_start(cfg, "", "digest")
            history = good[start.path]
            assert start.goes_on
            assert history[-1] == max(updates[-1] for updates in good.values())


def test_a_stock_run_that_has_reset_its_count_is_not_undone(folder):
    with saving() as save:
        save(config(folder), [14], None)
        save(config(folder), [14, 3], None)
    assert recovery.choose_start(config(folder), "", "digest").path.endswith("_last.pt")


class Runs:
    def __reduce__(self):
        return pytest.fail, ("a header must be read without running the file's code",)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_header_is_read_from_either_format(tmp_path, zipped):
    state = {
        "model": torch.nn.Linear(2, 2).state_dict(),
        "optimizer_history": [{"num_updates": 9}, {"num_updates": 12}],
        "extra_state": {"own": Runs()},
        "last_optimizer_state": {},
    }
    torch.save(state, tmp_path / "a.pt", _use_new_zipfile_serialization=zipped)
    assert Saved(str(tmp_path / "a.pt")).header == Header(12, 2, True)


def test_a_lease_keeps_a_second_run_out_until_it_goes_silent(monkeypatch, tmp_path):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    folder = f"memory://{tmp_path.name}"
    first = lock.lock_save_dir(folder, "")
    with pytest.raises(UsageError, match=rf"another run \(process {os.getpid()} on"):
        lock.lock_save_dir(folder, "")
    lock.lock_save_dir(folder, "-other").release()
    first._released.set()  # As if it were killed.
    second = lock.lock_save_dir(folder, "")
    with pytest.raises(UsageError, match="another run"):
        first.confirm()
    first.release()
    second.confirm()
    second.release()
    assert not storage.names_in(folder)


def test_a_killed_runs_workers_do_not_hold_its_lock(tmp_path):
    code = (
        "import os, sys; from fairseq_tpu.saving.lock import lock_save_dir;"
        "held = lock_save_dir(sys.argv[1], ''); os.fork() or print(flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], **pipes) as holder:
        holder.stdout.readline()
        with pytest.raises(UsageError, match=f"process {holder.pid} on"):
            lock.lock_save_dir(str(tmp_path), "")
        holder.kill()
        holder.wait()
        lock.lock_save_dir(str(tmp_path), "").release()
    assert not os.listdir(tmp_path)


def test_a_checkpoint_that_cannot_be_written_is_foreseen(tmp_path):
    with pytest.raises(UsageError, match=r"checkpoint\['task_state'\]\['f'\] cannot be pickled"):
        contents.check_can_save({"task_state": {"f": lambda: 0}}, str(tmp_path))
    with pytest.raises(UsageError, match="MiB free, and a checkpoint takes at least"):
        contents.check_can_save({"model": torch.empty(2**50, device="meta")}, str(tmp_path))


def test_an_unknown_scheme_is_named():
    with pytest.raises(UsageError, match="nowhere://bucket"):
        storage.exists("nowhere://bucket")
