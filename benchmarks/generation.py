"""Beam search on the devices against stock `--cpu`, on the same cores, once all has compiled.

It takes the arguments of fairseq-generate. It also says which hypotheses differ, and by how much.
"""

import sys
import time

import torch
from fairseq import checkpoint_utils, options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

from fairseq_tpu.batching.shapes import Limits
from fairseq_tpu.generation.generator import OnDevices, positions_of
from fairseq_tpu.generation.resident import Resident, rewritten
from fairseq_tpu.generation.work import Work
from fairseq_tpu.options import PluginConfig
from fairseq_tpu.xla import diagnostics, runtime


def timed(run):
    began, busy = time.perf_counter(), time.thread_time()
    found = run()
    return found, time.perf_counter() - began, time.thread_time() - busy


def compare(ours, stock):
    differing, gap = 0, 0.0
    for mine, its in zip(ours, stock, strict=True):
        apart = abs(float(mine[0]["score"] - its[0]["score"]))
        if not torch.equal(mine[0]["tokens"], its[0]["tokens"]):
            differing += 1
            print(f"another hypothesis, whose score is {apart:.1e} from stock's")
        gap = max(gap, apart)
    print(f"{differing} of {len(ours)} hypotheses differ; all scores are within {gap:.1e}")


def main():
    cfg = convert_namespace_to_omegaconf(
        options.parse_args_and_arch(options.get_generation_parser())
    )
    data, task = cfg.dataset, tasks.setup_task(cfg.task)
    limits = Limits(data.max_tokens or (None if data.batch_size else 12000), data.batch_size)
    (model,), saved = checkpoint_utils.load_model_ensemble([cfg.common_eval.path], task=task)
    model.prepare_for_inference_(cfg)
    task.load_dataset(data.gen_subset, task_cfg=saved.task)
    epochs = task.get_batch_iterator(
        task.dataset(data.gen_subset), limits.max_tokens, limits.max_rows
    )
    batches = list(epochs.next_epoch_itr(shuffle=False))
    generator, stock_steps = task.build_generator([model], cfg.generation), []

    def infer_all():
        return [x for own in batches for x in task.inference_step(generator, [model], own)]

    with generator.model.single_model.decoder.layers[0].register_forward_hook(
        lambda *unused: stock_steps.append(1)
    ):
        task.inference_step(generator, [model], batches[0])
        stock_steps.clear()
        stock, stock_seconds, stock_busy = timed(infer_all)

    devices = runtime.start_for_inference(
        PluginConfig(), cfg.distributed_training.distributed_world_size
    )
    work = Work(
        [Resident.upload(rewritten(model, False, positions_of(model)), devices)], devices, limits
    )
    on_devices = OnDevices(generator, work)
    calls = on_devices.calls([infer_all])
    generator.generate = on_devices.generate
    on_devices.search.compile(on_devices.rows_of(calls))
    graphs = diagnostics.compiles()[0]
    ours, seconds, busy = timed(lambda: on_devices.prepare(calls) or infer_all())
    if diagnostics.compiles()[0] != graphs:
        sys.exit("a graph was compiled while the clock ran")

    compare(ours, stock)
    print(f"{graphs} graphs on {devices.count} devices; {work.steps} steps, {work.reads} reads")
    rates = len(ours) / seconds, len(stock) / stock_seconds
    print(
        "sentences per second: {:.0f}, and stock {:.0f}: {:.2f} times".format(
            *rates, rates[0] / rates[1]
        )
    )
    host = 1000 * busy / work.steps, 1000 * stock_busy / len(stock_steps)
    print("host ms per step: {:.1f}, and stock {:.1f}: 1/{:.0f}".format(*host, host[1] / host[0]))


if __name__ == "__main__":
    main()
