"""The share of real samples in each speech recipe's shapes, against that in fairseq's batches.

A batch's cropping and padding follow from its clips' lengths, so small models stand for the
recipes' own. The flags that decide the batches are the recipes', and further ones may be given.
"""

import argparse
import shlex
import shutil
import tempfile
from pathlib import Path

import torch
from host_runs import OURS, on_the_host
from runs import stack

_SMALL = (
    f"{stack('encoder', 1, 16)} --conv-feature-layers '[(8, 400, 320)]' --conv-pos-groups 1 "
    "--final-dim 8"
)
_ALL = f"{OURS} --required-batch-size-multiple 1"
_CROPPED = "--max-sample-size 250000 --min-sample-size 32000 --max-tokens 1400000"
WAV2VEC = "--task audio_pretraining --arch wav2vec2 --criterion wav2vec --infonce"
HUBERT = "--task hubert_pretraining --labels '[\"km\"]' --arch hubert --criterion hubert"
CTC = "--task audio_finetuning --labels ltr --arch wav2vec_ctc --criterion ctc"


def shares(trainer, start):
    """Stock's share of real samples, ours in the rows in use and with filler rows, the shapes."""
    iterator = start()
    survey, steps, layout = iterator.survey, iterator.schedule.steps, trainer.layout(True)
    source, real, stock, used, slots = survey.source, 0, 0, 0, 0
    for step in range(len(steps)):
        for placement in layout.place(steps, step, survey.lengths):
            width = source.backbone.aligned(placement.shape.lengths[0])
            for batch in filter(None, placement.batches):
                sample = source.collate(batch, placement.shape, (0,))
                real += source.count(sample, batch, placement.shape)["real_slots"]
                stock += sample["net_input"]["source"].numel()
                used, slots = used + len(batch) * width, slots + placement.shape.rows * width
    return real / stock, real / used, real / slots, len(layout.shapes)


def write_units(folder):
    for manifest in folder.glob("*.tsv"):
        sizes = [int(line.split("\t")[1]) for line in manifest.read_text().splitlines()[1:]]
        manifest.with_suffix(".km").write_text("".join("0 " * (n // 160) + "\n" for n in sizes))
    (folder / "dict.km.txt").write_text("0 1\n")


def save_untrained(trainer, start):
    start()
    torch.save(trainer.state_dict(), Path(trainer.cfg.task.data, "untrained.pt"))


def main(scratch):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="from `fairseq-tpu prepare audio --transcripts`")
    args, further = parser.parse_known_args()
    data = shutil.copytree(args.data, scratch / "data")
    write_units(data)
    on_the_host(save_untrained, data, f"{WAV2VEC} {_SMALL} {_CROPPED} {OURS}")
    jobs = {
        "wav2vec2.sh": f"{WAV2VEC} {_SMALL} {_CROPPED} --max-update 400000",
        "hubert.sh": f"{HUBERT} {_SMALL} {_CROPPED} --label-rate 100 --max-update 400000",
        "wav2vec2_ctc.sh": (
            f"{CTC} --w2v-path {data}/untrained.pt --max-tokens 1600000 --max-update 80000"
        ),
    }
    print("| Recipe | Stock's batches | Rows in use | With filler rows | Shapes |")
    print("|---" * 5 + "|")
    for name, flags in jobs.items():
        *found, shapes = on_the_host(shares, data, f"{flags} {_ALL} {shlex.join(further)}")
        cells = " | ".join(f"{share:.1%}" for share in found)
        print(f"| `{name}` | {cells} | {shapes} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
