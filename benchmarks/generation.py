"""Beam search on the devices against stock `--cpu` and CTranslate2, once all has compiled.

It takes the arguments of fairseq-generate. All three get the cores that this process may use, and
take turns; each one's best round counts. It also says which hypotheses differ, and by how much.
"""

import argparse
import os
import sys
import tempfile
import time

import ctranslate2
import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_tpu.config.options import PluginConfig
from fairseq_tpu.data.batching.shapes import Limits
from fairseq_tpu.generation.engine import Engine
from fairseq_tpu.generation.generator import OnDevices, positions_of
from fairseq_tpu.generation.resident import Resident, rewritten
from fairseq_tpu.patches import replaced
from fairseq_tpu.xla import diagnostics, runtime

ROUNDS = 2
CORES = len(os.sched_getaffinity(0))


def timed(run):
    """The seconds, those in which this thread was busy, and the result."""
    began, busy = time.perf_counter(), time.thread_time()
    found = run()
    return time.perf_counter() - began, time.thread_time() - busy, found


def compare(ours, stock):
    differing, gap = 0, 0.0
    for mine, its in zip(ours, stock, strict=True):
        apart = abs(float(mine[0]["score"] - its[0]["score"]))
        if not torch.equal(mine[0]["tokens"], its[0]["tokens"]):
            differing += 1
            print(f"another hypothesis, whose score is {apart:.1e} from stock's")
        gap = max(gap, apart)
    print(f"{differing} of {len(ours)} hypotheses differ; all scores are within {gap:.1e}")


def with_ctranslate2(cfg, task, batches):
    """A function that translates stock's batches, in fp32, and gives each best one's words."""
    # It loads only what it is told is safe, and a checkpoint holds its flags in a Namespace.
    with (
        tempfile.TemporaryDirectory() as folder,
        torch.serialization.safe_globals([argparse.Namespace]),
    ):
        converter = ctranslate2.converters.FairseqConverter(cfg.common_eval.path, cfg.task.data)
        converter.convert(folder, force=True)
        translator = ctranslate2.Translator(folder, compute_type="float32", intra_threads=CORES)
    words, search = task.source_dictionary, cfg.generation
    skipped = (words.pad(), words.eos())

    def translate(sample):
        sources = sample["net_input"]["src_tokens"]
        return translator.translate_batch(
            [[words[word] for word in row if word not in skipped] for row in sources.tolist()],
            beam_size=search.beam,
            length_penalty=search.lenpen,
            max_decoding_length=int(search.max_len_a * sources.size(1) + search.max_len_b),
            min_decoding_length=search.min_len,
        )

    return lambda: [x.hypotheses[0] for sample in batches for x in translate(sample)]


def main():
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_generation_parser())
    )
    torch.set_num_threads(CORES)
    data, task = cfg.dataset, tasks.setup_task(cfg.task)
    limits = Limits(data.max_tokens or (None if data.batch_size else 12000), data.batch_size)
    (model,), saved = checkpoint_utils.load_model_ensemble([cfg.common_eval.path], task=task)
    model.prepare_for_inference_(cfg)
    task.load_dataset(data.gen_subset, task_cfg=saved.task)
    epochs = task.get_batch_iterator(
        task.dataset(data.gen_subset), limits.max_tokens, limits.max_rows
    )
    batches = list(epochs.next_epoch_itr(shuffle=False))
    generator = task.build_generator([model], cfg.generation)

    def infer_all():
        return [x for sample in batches for x in task.inference_step(generator, [model], sample)]

    infer_with_peer = with_ctranslate2(cfg, task, batches)
    devices = runtime.start_for_inference(
        PluginConfig(), cfg.distributed_training.distributed_world_size
    )
    engine = Engine(
        [Resident.upload(rewritten(model, False, positions_of(model)), devices)], devices, limits
    )
    on_devices = OnDevices(generator, engine)
    calls = on_devices.calls([infer_all])
    on_devices.search.compile(on_devices.rows_of(calls))
    graphs = diagnostics.compiles()[0]

    def infer_on_devices():
        on_devices.prepare(calls)
        with replaced(generator, "generate", on_devices.generate):
            return infer_all()

    sides = infer_on_devices, infer_all, infer_with_peer
    rounds = [[timed(side) for side in sides] for _ in range(ROUNDS)]
    if diagnostics.compiles()[0] != graphs:
        sys.exit("a graph was compiled while the clock ran")
    best = (min(runs, key=lambda run: run[0]) for runs in zip(*rounds, strict=True))
    seconds, busy, (ours, stock, peer) = zip(*best, strict=True)

    compare(ours, stock)
    words = task.target_dictionary
    expected = ([words[word] for word in x[0]["tokens"][:-1].tolist()] for x in stock)
    differing = sum(mine != its for mine, its in zip(peer, expected, strict=True))
    print(f"{differing} of CTranslate2's differ from stock's")
    print(
        f"{graphs} graphs on {devices.count} devices and {CORES} cores; {engine.steps // ROUNDS} "
        f"steps, {engine.reads // ROUNDS} reads; "
        f"{engine.live_rows / engine.computed_rows:.1%} live rows"
    )
    print(f"sentences per second: {len(ours) / seconds[0]:.0f}")
    for name, its in zip(("stock", "CTranslate2"), seconds[1:], strict=True):
        print(f"{its / seconds[0]:.2f} times {name}'s {len(ours) / its:.0f}")
    print(f"the host's thread is busy for {busy[0] / seconds[0]:.0%} of our time")


if __name__ == "__main__":
    main()
