"""A machine with the fault, or the build, that the environment names."""

import atexit
import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import time

import torch
from fairseq.data import LanguagePairDataset
from fairseq.tasks.translation import TranslationTask

import fairseq_tpu
from fairseq_tpu.data.sources.bulk import examples_of
from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.training.base_trainer import BaseTrainer
from fairseq_tpu.training.xla_trainer import XlaTrainer
from fairseq_tpu.xla import downloads

fairseq_tpu.activate()


def before(owner, name, action):
    stock = getattr(owner, name)

    def hooked(self, *args, **kwargs):
        action(self, *args)
        return stock(self, *args, **kwargs)

    setattr(owner, name, hooked)


def at_update(variable, method, action):
    if variable in os.environ:
        update = int(os.environ[variable])
        before(BaseTrainer, method, lambda t, *_: t.get_num_updates() == update and action())


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


at_update("SIGTERM_IN_VALIDATION", "begin_valid_epoch", terminate)
at_update("HANG_IN_VALIDATION", "begin_valid_epoch", lambda: time.sleep(999))

if "SIGTERM_AT" in os.environ:
    before(
        BaseTrainer,
        "set_num_updates",
        lambda _, update: update == int(os.environ["SIGTERM_AT"]) and terminate(),
    )

if fault := os.environ.get("WORKER"):

    def strike(examples):
        if multiprocessing.current_process().name == "data worker" and 77 in examples:
            if fault == "raises":
                raise LookupError("example 77 is unreadable")
            print(f"the worker gets {fault}", flush=True)
            os.kill(os.getpid(), getattr(signal, fault))

    before(LanguagePairDataset, "collater", lambda _, items: strike([x["id"] for x in items]))
    before(TokenSource, "pad_in_bulk", lambda _, batches, *rest: strike(examples_of(batches)))

if "UNPICKLABLE" in os.environ:
    TranslationTask.state_dict = lambda task: {"tokenizer": lambda text: text}

if "--num-hosts" in sys.argv:
    downloads.MOST_ELEMENTS = 200  # So that even a small table comes in several slabs.

if "COUNT_REPORTS" in os.environ:

    def count(trainer, samples):
        print(
            "reports on the devices:",
            sum(not torch.is_tensor(update.metric_sums) for _, update in trainer.reporter.pending),
        )

    before(XlaTrainer, "train_step", count)

if "GLOO_RANKS" in os.environ:
    torch.cuda.device_count = lambda: int(os.environ["GLOO_RANKS"])

if "FIRST_RANK_LINGERS" in os.environ:

    @atexit.register
    def hang_up_and_linger():
        """The other ranks lose their connections, and exit before this one."""
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 0:
            for number in map(int, os.listdir("/proc/self/fd")):
                with (
                    contextlib.suppress(OSError),
                    socket.socket(fileno=os.dup(number)) as connection,
                ):
                    connection.getpeername()  # gloo aborts if its listener goes.
                    connection.shutdown(socket.SHUT_RDWR)
            time.sleep(60)


if "MOST_BYTES" in os.environ:
    import user_plugin  # noqa: F401
