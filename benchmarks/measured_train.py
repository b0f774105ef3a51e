"""Run `fairseq-train` and measure it: `measured_train.py RESULT.json CAP STEADY ARGS`.

It times the first epoch, for at most CAP seconds, and then STEADY more updates. Without
--user-dir, stock `--tpu` gets the least mending that lets it run.
"""

import argparse
import json
import os
import resource
import statistics
import sys
import time
from pathlib import Path

import fairseq.utils
import fairseq_cli.train
import torch
from fairseq.tasks import FairseqTask
from fairseq.tasks.audio_pretraining import AudioPretrainingTask, InferredW2vConfig
from omegaconf import OmegaConf

from fairseq_tpu.step.forward import Forward
from fairseq_tpu.xla import diagnostics
from fairseq_tpu.xla.library import load_torch_xla

RESULT, CAP, STEADY = Path(sys.argv[1]), float(sys.argv[2]), int(sys.argv[3])
sys.argv[1:] = sys.argv[4:]
ON_XLA, PLUGIN = "--tpu" in sys.argv, "--user-dir" in sys.argv


def mend_stock():
    os.environ["FAIRSEQ_TPU_STAY_OFF"] = "1"
    if "multilingual_denoising" in sys.argv:  # It and BART both declare --max-source-positions.
        flags = argparse._ActionsContainer
        flags._handle_conflict_error = flags._handle_conflict_resolve
    if not ON_XLA:
        return
    load_torch_xla().core.xla_model.get_memory_info = lambda device: {"kb_free": 0, "kb_total": 0}
    torch.autograd.set_multithreading_enabled(
        False
    )  # So that host time includes the backward pass.
    tpu_data_loader = fairseq.utils.tpu_data_loader

    def from_the_start(batches):
        # Stock asks for the position after its prefetching thread has begun to advance it.
        loader = tpu_data_loader(batches)
        loader.n = 0
        return loader

    fairseq.utils.tpu_data_loader = from_the_start
    build_model = AudioPretrainingTask.build_model

    def inferring_masks(task, cfg, **options):
        plain = OmegaConf.to_container(cfg, enum_to_str=True)
        names = InferredW2vConfig.__dataclass_fields__
        inferred = {"inferred_w2v_config": {name: plain[name] for name in names}}
        task.cfg = OmegaConf.create(OmegaConf.to_container(task.cfg, enum_to_str=True) | inferred)
        return build_model(task, cfg, **options)

    AudioPretrainingTask.build_model = inferring_masks


class Counts:
    """Tokens as the criterion counts them, and slots as the collater fills them."""

    def __init__(self, trainer):
        self.trainer, self.tokens, self.real, self.slots = trainer, 0, 0, 0
        if PLUGIN:
            return
        train_step = trainer.task.train_step

        def counting(**arguments):
            result = train_step(**arguments)
            self.tokens += int(result[2]["ntokens"])
            return result

        trainer.task.train_step = counting

    def real_tokens(self):
        if PLUGIN:
            self.trainer.flush()
            return self.trainer.summary.totals["ntokens"]
        return self.tokens

    def real_share(self, iterator):
        if PLUGIN:
            return (
                self.trainer.summary.totals["real_slots"]
                / self.trainer.summary.totals["used_slots"]
            )
        for batch in iterator.frozen_batches[:: 1 + len(iterator.frozen_batches) // 200]:
            inputs = iterator.collate_fn([iterator.dataset[i] for i in batch])["net_input"]
            masks = [
                inputs[name] != 1 for name in ("src_tokens", "prev_output_tokens") if name in inputs
            ]
            masks = masks or [
                ~inputs.get("padding_mask", torch.zeros_like(inputs["source"], dtype=bool))
            ]
            self.real += sum(int(mask.sum()) for mask in masks)
            self.slots += sum(mask.numel() for mask in masks)
        return self.real / self.slots


def compiles():
    if PLUGIN or not ON_XLA:
        return diagnostics.compiles()[0] if ON_XLA else 0
    return (load_torch_xla().debug.metrics.metric_data("CompileTime") or [0])[0]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


class Measurement:
    def __init__(self, trainer, iterator):
        self.counts, self.iterator, self.updates = Counts(trainer), iterator, len(iterator)
        self.result, self.host_times, self.memory = {}, [], []
        self.train_step, trainer.train_step = trainer.train_step, self.step
        self.aside = {}
        if PLUGIN:
            self.clock(Forward, "upload")
            self.clock(type(trainer), "flush")
        self.done, self.began = 0, self.now()

    def now(self):
        """Once the devices have done all that they were given."""
        if PLUGIN:
            self.counts.trainer.flush()
        elif ON_XLA:
            load_torch_xla()._XLAC._xla_wait_device_ops([])
        return time.perf_counter()

    def clock(self, owner, name):
        """Add up a method's CPU time, in whichever thread it runs."""
        method = getattr(owner, name)

        def clocked(*arguments):
            before = time.thread_time()
            result = method(*arguments)
            self.aside[name] = self.aside.get(name, 0) + time.thread_time() - before
            return result

        setattr(owner, name, clocked)

    def step(self, samples):
        before = time.thread_time()
        output = self.train_step(samples)
        self.host_times.append(time.thread_time() - before)
        self.memory.append(resident_bytes())
        self.done += 1
        if self.done < self.updates and time.perf_counter() - self.began > CAP:
            seconds = (self.now() - self.began) * self.updates / self.done
            self.finish(epoch_seconds=seconds, capped_at=self.done)
        if self.done == self.updates:
            self.result = {"epoch_seconds": self.now() - self.began, "compiles": compiles()}
        if self.done == self.updates + 1:  # After the loader has started again.
            self.window = self.counts.real_tokens(), self.now(), compiles(), time.process_time()
        late = self.done > self.updates + 3 and time.perf_counter() - self.window[1] > CAP / 4
        if self.done == self.updates + 1 + STEADY or late:
            tokens, began, graphs, busy = self.window
            seconds, updates = self.now() - began, self.done - self.updates - 1
            self.finish(
                tokens_per_second=(self.counts.real_tokens() - tokens) / seconds,
                seconds_per_update=seconds / updates,
                cpu_seconds=(time.process_time() - busy) / updates,
                still_compiling=compiles() > graphs,
            )
        return output

    def finish(self, **more):
        steady = self.host_times[self.updates + 1 :] or self.host_times
        result = {"compiles": compiles(), "updates": self.updates, **self.result, **more}
        # The median leaves out the rare update that is traced again as a check.
        result["host_seconds"] = statistics.median(steady) + sum(self.aside.values()) / self.done
        result["peak_bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        result["resident_bytes"] = self.memory
        result["real_share"] = self.counts.real_share(self.iterator)
        RESULT.write_text(json.dumps(result))
        os._exit(0)  # Stock's loader threads would keep the process alive.


def measured(train):
    def train_epoch(cfg, trainer, task: FairseqTask, iterator):
        if "train_step" not in vars(trainer):
            Measurement(trainer, iterator)
        return train(cfg, trainer, task, iterator)

    return train_epoch


if not PLUGIN:
    mend_stock()
fairseq_cli.train.train = measured(fairseq_cli.train.train)
fairseq_cli.train.cli_main()
