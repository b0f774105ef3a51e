"""Run `fairseq-train` with something else in the place of its updates."""

import argparse
import multiprocessing
import os
import shlex
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import fairseq_cli.train
from runs import ADAM, stack, transformer

from fairseq_tpu.data.feeding.groups import GroupMaker

REPLICAS = 8
OURS = f"--user-dir fairseq_tpu --emulate-replicas {REPLICAS}"
TRANSLATION = f"--arch transformer {transformer(1, 16)} --share-all-embeddings"
MASKED_LM = f"--task masked_lm --criterion masked_lm --arch roberta_base {stack('encoder', 1, 16)}"
MBART = (
    f"--task multilingual_denoising --arch mbart_base {transformer(1, 16)} --langs en "
    "--add-lang-token --mask 0.35 --mask-length span-poisson --replace-length 1 "
    "--permute-sentences 1 --rotate 0"
)
_QUIET = f"{ADAM} --cpu --no-save --disable-validation"


class _Done(BaseException):
    pass


def _lay_out(trainer):
    """The trainer then makes the batches that --tpu would upload, without starting XLA."""
    trainer.planner = trainer.training_planner(devices=trainer.replicas)
    layout = trainer.planner.layout(trainer.planner.kinds()[0], may_pool=True)
    trainer.planner.announce(layout)
    trainer.layout = lambda training: layout
    trainer.group_maker = lambda training: GroupMaker(layout.devices, range(layout.devices), False)


def _child(measure, data, flags, log):
    os.dup2(log, 1)
    os.dup2(log, 2)
    if "--user-dir" not in flags:  # The denoising task and BART declare the same flag.
        options = argparse._ActionsContainer
        options._handle_conflict_error = options._handle_conflict_resolve
    load, loaded = fairseq_cli.train.checkpoint_utils.load_checkpoint, []

    def instead(cfg, trainer, **options):
        def start():
            iterator = load(cfg, trainer, **options)[1]
            if hasattr(trainer, "group_maker"):
                _lay_out(trainer)
            return iterator

        loaded.append(measure(trainer, start))
        raise _Done

    fairseq_cli.train.checkpoint_utils = argparse.Namespace(
        **{**vars(fairseq_cli.train.checkpoint_utils), "load_checkpoint": instead}
    )
    sys.argv = ["fairseq-train", str(data), *shlex.split(f"{_QUIET} {flags}")]
    try:
        fairseq_cli.train.cli_main()
    except _Done:
        return loaded[0]


def on_the_host(measure, data, flags):
    """`measure(trainer, start)`, in a process of its own. `start()` gives the epoch's iterator."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryFile("w+") as log, ProcessPoolExecutor(1, context) as pool:
        job = pool.submit(_child, measure, data, flags, log.fileno())
        if job.exception():
            log.seek(0)
            print(log.read()[-3000:], file=sys.stderr)
        return job.result()
