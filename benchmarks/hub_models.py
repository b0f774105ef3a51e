"""Import three real models from the Hugging Face hub, compare them with transformers, export them.

This process loads fairseq without the plugin. It needs the `hub` extra, about 12 GB of memory and
8 GB of disk. The exit status is 1 if a check fails.
"""

import argparse
import logging
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import soundfile
import torch
import transformers
from fairseq import checkpoint_utils
from fairseq.data import data_utils
from runs import PLUGIN, command
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from fairseq_tpu.files.text_files import read_lines

TOLERANCE = 1e-4
SENTENCES, CLIPS, ARTICLE = 16, 8, 30
"""How many give logits, and how many sentences are summarised."""


def run(program: str, *words: Any) -> str:
    done = subprocess.run([command(program), *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{program} {words[0]} failed:\n{done.stderr[-3000:]}")
    return done.stdout


class Trial:
    def __init__(self, name: str, folder: Path, args: argparse.Namespace) -> None:
        self.name, self.folder, self.args, self.passed = name, folder, args, True
        self.imported, self.checkpoint = folder / "imported", folder / "imported/model.pt"
        self.said = run("fairseq-tpu", "import", name, "--out", self.imported)
        self.label = f"`{name}`"
        self.lines = [line.strip() for line in read_lines(args.text)]

    def report(self, check: str, result: str, passed: bool) -> None:
        print(f"| {self.label} | {check} | {result}{'' if passed else ' FAILS'} |", flush=True)
        self.passed &= passed

    def count(self, check: str, ours: list[Any], theirs: list[Any]) -> None:
        equal = sum(mine == its for mine, its in zip(ours, theirs, strict=True))
        self.report(check, f"{equal:,} of {len(ours):,} equal", equal == len(ours) > 0)

    def logits(self, pairs: list[tuple[Tensor, Tensor]], check: str = "Logits") -> None:
        gap = max(float((ours - theirs).abs().max()) for ours, theirs in pairs)
        self.report(check, f"within {gap:.1e}", gap <= TOLERANCE)

    def stock_model(self) -> Any:
        return checkpoint_utils.load_model_ensemble([str(self.checkpoint)])[0][0].eval()

    def token_ids(self) -> list[Tensor]:
        """Returns the first sentences, as the hub's tokenizer gives them."""
        text, out = self.args.text, self.folder / "prepared"
        splits = ["--train", text, "--valid", text, "--out", out]
        run("fairseq-tpu", "prepare", "monolingual", "--vocab-from", self.imported, *splits)
        ours = [[0, *row.tolist()] for row in data_utils.load_indexed_dataset(str(out / "valid"))]
        theirs = transformers.AutoTokenizer.from_pretrained(self.name)(self.lines).input_ids
        self.count("Sentences' token ids", ours, theirs)
        return [torch.tensor([ids]) for ids in theirs[:SENTENCES]]

    def export(self) -> None:
        run("fairseq-tpu", "export", self.checkpoint, "--out", self.folder / "exported")
        kind = getattr(
            transformers, transformers.AutoConfig.from_pretrained(self.name).architectures[0]
        )
        # As transformers loads them, since it has renamed some tensors since the hub got them.
        before, found = kind.from_pretrained(self.name, output_loading_info=True)
        before, after = (
            before.state_dict(),
            kind.from_pretrained(self.folder / "exported").state_dict(),
        )
        equal = [
            torch.equal(x, after[key])
            for key, x in before.items()
            if key not in found["missing_keys"]
        ]
        if unused := found["unexpected_keys"]:
            with (
                safe_open(cached_file(self.name, "model.safetensors"), "pt") as original,
                safe_open(self.folder / "exported/model.safetensors", "pt") as exported,
            ):
                equal += [
                    torch.equal(original.get_tensor(key), exported.get_tensor(key))
                    for key in unused
                ]
        self.count("Tensors after an export", equal, [True] * len(equal))


def roberta(trial: Trial) -> None:
    ours, theirs = trial.stock_model(), transformers.RobertaForMaskedLM.from_pretrained(trial.name)
    trial.logits([(ours(ids)[0], theirs(ids).logits) for ids in trial.token_ids()])


def bart_logits(trial: Trial) -> None:
    ours = trial.stock_model()
    theirs = transformers.BartForConditionalGeneration.from_pretrained(trial.name)
    trial.logits(
        [
            (ours(ids, None, ids.roll(1))[0], theirs(ids, decoder_input_ids=ids.roll(1)).logits)
            for ids in trial.token_ids()
        ]
    )


def bart(trial: Trial) -> None:
    bart_logits(trial)
    (article := trial.folder / "article").write_text(" ".join(trial.lines[:ARTICLE]) + "\n")
    advice = shlex.split(trial.said.partition("to generate with it:\n")[2].splitlines()[0])
    # fairseq without the plugin or its CUDA extension would block no n-gram.
    job = [trial.imported, *advice, "--no-repeat-ngram-size", 0, "--input", article]
    ours, stock = (
        re.findall(r"^D-\d+\t\S+\t(.*)", run("fairseq-interactive", *job, *side.split()), re.M)
        for side in (PLUGIN, "--cpu")
    )
    trial.count("Summaries on the devices, against stock's", ours, stock)


def wav2vec(trial: Trial) -> None:
    paths = sorted(trial.args.audio.glob("*.flac"))
    processor = transformers.AutoProcessor.from_pretrained(trial.name)
    ours, theirs = trial.stock_model(), transformers.Wav2Vec2ForCTC.from_pretrained(trial.name)
    pairs, expected = [], []
    for path in paths:
        samples, rate = soundfile.read(path, dtype="float32")
        clip = processor(samples, sampling_rate=rate, return_tensors="pt").input_values
        logits = theirs(clip).logits[0]
        expected.append(processor.decode(logits.argmax(dim=-1)))
        if len(pairs) < CLIPS:
            mine = ours(source=clip, padding_mask=None)["encoder_out"][:, 0]
            pairs.append((mine, logits))
    trial.logits(pairs)
    devices = ["--distributed-world-size", trial.args.devices]
    heard = run("fairseq-tpu", "transcribe", *devices, "--window", 80, trial.checkpoint, *paths)
    found = [line.partition("\t")[2] for line in heard.splitlines() if "\t" in line]
    trial.count("Transcripts on the devices", found, expected)


MODELS = {
    "FacebookAI/roberta-base": roberta,
    "facebook/bart-large-cnn": bart,
    "facebook/wav2vec2-base-960h": wav2vec,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, required=True, help="English sentences, one per line")
    parser.add_argument("--audio", type=Path, required=True, help="a folder of 16 kHz FLAC files")
    parser.add_argument("--devices", type=int, default=2, help="for transcribing")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args, passed = parser.parse_args(), True
    torch.set_grad_enabled(False)
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print("| Model | Check | Result |\n|---|---|---|")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            MODELS[name](trial := Trial(name, Path(folder), args))
            trial.export()
        passed &= trial.passed
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
