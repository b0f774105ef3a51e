"""Real tokens per CPU second of the loader, reading, noise, collating and padding included."""

import itertools
import tempfile
import time
from pathlib import Path

import made_up_text
from host_runs import MASKED_LM, MBART, OURS, TRANSLATION, on_the_host

from fairseq_tpu.data.sources.source import COUNTS

BLOCKS = "--sample-break-mode complete --tokens-per-sample"
JOBS = {
    "translation": ("pairs", TRANSLATION),
    "masked LM, 512 tokens": ("text", f"{MASKED_LM} {BLOCKS} 512"),
    "masked LM, sentences": ("text", f"{MASKED_LM} --sample-break-mode eos"),
    "mBART, 512 tokens": ("text", f"{MBART} {BLOCKS} 512"),
    "mBART, 128 tokens": ("text", f"{MBART} {BLOCKS} 128"),
}
_SECONDS = 1.5


def tokens_of(item):
    if isinstance(item, dict):
        return item["ntokens"]
    return sum(
        micro_step["counts"].numpy()[:, COUNTS.index("ntokens")].sum()
        for micro_step in item.micro_steps
    )


def tokens_per_second(trainer, start):
    tokens, items = 0, start().next_epoch_itr()
    next(items)
    began = time.process_time()
    for item in itertools.takewhile(lambda _: time.process_time() < began + _SECONDS, items):
        tokens += tokens_of(item)
        ended = time.process_time()
    return tokens / (ended - began)


def main(scratch):
    lengths = made_up_text.wmt_like(300_000)
    made_up_text.write_pairs(scratch / "pairs", lengths)
    made_up_text.write_monolingual(scratch / "text", lengths[:, 0])
    print(
        "| Million target tokens per CPU second | Stock | Default | `--pack` |\n|---|---|---|---|"
    )
    for name, (data, flags) in JOBS.items():
        flags = f"{flags} --max-tokens 4096 --num-workers 0 --data-buffer-size 0"
        stock, *ours = (
            on_the_host(tokens_per_second, scratch / data, f"{flags} {side}") / 1e6
            for side in ("", OURS, f"{OURS} --pack")
        )
        cells = [f"{stock:.2f}", *(f"{speed:.1f} ({speed / stock:.1f} times)" for speed in ours)]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
