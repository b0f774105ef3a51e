"""Hold what a command generates on the devices against fairseq without the plugin."""

import re

import numpy as np

from support.commands import PLUGIN, run, words, xla
from support.jobs import TRANSFORMER

_SCORED = re.compile(r"^([HDP]-\d+)\t(.*)$", re.M)


def _lines(output):
    """The lines without their scores, and the scores."""
    scores = []

    def take(found):
        numbers, _, text = found[2].partition("\t")
        scores.append(list(map(float, numbers.split())))
        return f"{found[1]}\t{text}"

    plain = _SCORED.sub(take, output).splitlines()
    return [line for line in plain if re.match(r"[STHDP]-\d+\t|Generate ", line)], scores


def assert_same_output(ours, stock):
    (lines, scores), (expected, its_scores) = _lines(ours.output), _lines(stock.output)
    assert lines == expected and scores
    for mine, its in zip(scores, its_scores, strict=True):
        # A P line is rounded to four places, and holds differences of fp32 running sums.
        rounding = 1e-4 + 2 * np.spacing(np.float32(abs(sum(its)))) if len(its) > 1 else 0
        np.testing.assert_allclose(mine, its, atol=1.1e-4 + rounding, rtol=1e-6)


def assert_generates_as_stock(*job, devices=2, command="generate", stock=""):
    job = (*job, "--num-workers 0 --no-progress-bar")
    ours = run(command, *job, PLUGIN, xla(devices), "--metrics-debug")
    assert "on the host" not in ours.output and not ours.host_operations()
    assert_same_output(ours, run(command, *job, stock, "--cpu"))
    return ours


def counts_of(result):
    pattern = r"(\d+) sentences in (\d+) steps and (\d+) reads; (\d+) graphs.*; ([\d.]+)% live"
    found = map(float, re.findall(pattern, result.output)[-1])
    return dict(zip(("sentences", "steps", "reads", "graphs", "live"), found, strict=True))


def modules_of_searches(folder, searches):
    """For each list of flags, the names and texts of the graphs that a TPU would get.

    `folder` has the dictionaries. Call this in another process, since it starts JAX.
    """
    import jax
    import torch
    from fairseq import options, tasks
    from fairseq.dataclass.utils import convert_namespace_to_omegaconf

    from fairseq_tpu.data.batching.shapes import Limits
    from fairseq_tpu.generation.engine import Engine
    from fairseq_tpu.generation.resident import Resident, rewritten
    from fairseq_tpu.generation.rules import Rules
    from fairseq_tpu.generation.search import Search
    from fairseq_tpu.xla.exports import ExportingDevices

    def parsed(parser, *flags):
        args = options.parse_args_and_arch(parser, words(folder, "-s en -t es", *flags))
        return convert_namespace_to_omegaconf(args)

    cfg, devices = parsed(options.get_training_parser(), TRANSFORMER), ExportingDevices(1, "tpu")
    task, found = tasks.setup_task(cfg.task), []
    model = task.build_model(cfg.model)
    batch = {"net_input": {"src_tokens": torch.full((4, 6), 7)}}
    for flags in searches:
        cfg = parsed(options.get_generation_parser(), flags)
        rules = Rules.of(task.build_generator([model], cfg.generation))
        resident = Resident.upload(rewritten(model, cfg.common.bf16, 256), devices)
        devices.exported.clear()
        search = Search(Engine([resident], devices, Limits(max_rows=4)), rules)
        search.compile(rules.sentences(batch, None, None))
        texts = (jax.export.deserialize(bytearray(x.content)) for x in devices.exported)
        found.append([(x.fun_name, x.mlir_module()) for x in texts])
    return found
