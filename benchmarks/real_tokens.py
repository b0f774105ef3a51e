"""The share of slots that hold real tokens over three epochs, and what one long pair costs."""

import argparse
import tempfile
from pathlib import Path

import made_up_text
import numpy as np
from host_runs import OURS, REPLICAS, TRANSLATION, on_the_host

from fairseq_tpu.data.feeding.schedule import Schedule

_EPOCHS = 3


def laid_out(trainer, start):
    """The lengths, the shapes, the share of real slots, the updates, and their micro-steps."""
    iterator = start()
    layout = trainer.layout(True)
    lengths, updates, slots, micro_steps = iterator.survey.lengths, len(iterator), 0, 0
    for epoch in range(1, _EPOCHS + 1):
        steps = Schedule(trainer.surveyor, iterator.survey, epoch, trainer._custom_batching).steps
        for step in range(len(steps)):
            placements = layout.place(steps, step, lengths)
            slots += layout.devices * sum(placement.shape.slots for placement in placements)
            micro_steps += len(placements)
    real = _EPOCHS * lengths[iterator.survey.examples].sum() / slots
    return lengths, len(layout.shapes), real, updates, micro_steps / _EPOCHS


def rows(name, data, replicas, max_tokens, scratch):
    job = f"{TRANSLATION} --max-tokens {max_tokens} {OURS} --emulate-replicas {replicas}"
    for packed in ("", "--pack"):
        lengths, shapes, real, updates, micro_steps = on_the_host(laid_out, data, f"{job} {packed}")
        longer = made_up_text.write_pairs(scratch / "longer", np.vstack([lengths, [1000, 900]]))
        with_long_pair = on_the_host(laid_out, longer, f"{job} {packed}")[2]
        print(
            f"| {name}{', `--pack`' * bool(packed)} | {replicas} x {max_tokens} | {shapes} "
            f"| {real:.1%} | {with_long_pair:.1%} | {updates} | {micro_steps / updates:.2f} |",
            flush=True,
        )


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="a prepared folder of pairs")
    data = parser.parse_args().data
    print(
        "| Data | Replicas x tokens | Shapes | Real tokens | With the long pair | Updates "
        "| Micro-steps for each |\n|" + "---|" * 7
    )
    for replicas, max_tokens in [(1, 4096), (REPLICAS, 640), (REPLICAS, 4096)] if data else ():
        rows(data.name, data, replicas, max_tokens, scratch)
    for pairs, longest in [(10**5, 100), (10**6, 200)]:
        folder = made_up_text.write_pairs(scratch / "wmt", made_up_text.wmt_like(pairs, longest))
        rows(f"WMT-like, {pairs:,} of up to {longest}", folder, REPLICAS, 4096, scratch)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
