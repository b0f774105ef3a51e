"""Import M2M-100, NLLB and mBART-50, compare them with transformers, and change their vocabulary.

Each is trimmed to English and German, and that model is extended to Czech. This process loads
fairseq without the plugin. With `--stand-ins`, the models are tiny and random, around XLM-R's
250,000 pieces. The exit status is 1 if a check fails.
"""

import argparse
import contextlib
import logging
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import stand_ins
import torch
import transformers
from fairseq import checkpoint_utils
from fairseq.data import data_utils
from hub_models import SENTENCES, Trial, run
from transformers.utils import cached_file

from fairseq_tpu.cli import main as cli
from fairseq_tpu.files.text_files import find, read_lines

MODELS = {
    "m2m100": ("facebook/m2m100_418M", "en", "de"),
    "nllb": ("facebook/nllb-200-distilled-600M", "eng_Latn", "deu_Latn"),
    "mbart50": ("facebook/mbart-large-50", "en_XX", "de_DE"),
}
LENGTH, MOST_UNKNOWN = 12, 0.001


def tool(*words: Any) -> None:
    """`fairseq-tpu`, in this process, which saves a start for each call."""
    with contextlib.redirect_stdout(sys.stderr):
        if status := cli.main(list(map(str, words))):
            sys.exit(status)


def prepared(model: Path, text: Path) -> list[list[int]]:
    with tempfile.TemporaryDirectory() as out:
        splits = ["--train", text, "--valid", text, "--out", out]
        tool("prepare", "monolingual", "--vocab-from", model, *splits)
        return [row.tolist() for row in data_utils.load_indexed_dataset(f"{out}/valid")]


def load(folder: Path) -> tuple[Any, Any]:
    (model,), _, task = checkpoint_utils.load_model_ensemble_and_task([str(folder / "model.pt")])
    return model.eval(), task.source_dictionary


def logits_of(model: Any, ids: list[int]) -> torch.Tensor:
    tokens = torch.tensor([ids])
    return model(tokens, None, tokens.roll(1))[0][0]


def against_transformers(trial: Trial, source: str, target: str) -> list[list[int]]:
    """Returns the first sentences' ids."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(
        trial.name, src_lang=source, tgt_lang=target
    )
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(trial.name)
    (ours, dictionary), expected = load(trial.imported), tokenizer(trial.lines).input_ids
    tag = dictionary.indices.get(f"[{source}]") or dictionary.indices[f"__{source}__"]
    found = [[tag, *ids] for ids in prepared(trial.imported, trial.args.text)]
    trial.count("Sentences' token ids", found, expected)
    some = [torch.tensor([ids]) for ids in expected[:SENTENCES]]
    trial.logits([(logits_of(ours, x[0].tolist()), theirs(x, labels=x).logits[0]) for x in some])

    (few := trial.folder / "few").write_text("\n".join(trial.lines[:SENTENCES]), encoding="utf-8")
    advice = shlex.split(re.search(r"to generate.*:\n(.*)", trial.said)[1])
    search = ["--cpu", "-s", source, "-t", target, "--beam", 1, "--max-len-b", LENGTH]
    output = run("fairseq-interactive", trial.imported, *advice, *search, "--input", few)
    greedy = {"num_beams": 1, "max_new_tokens": LENGTH, "forced_eos_token_id": None}
    greedy["forced_bos_token_id"] = tokenizer(text_target="").input_ids[0]
    written = [dictionary.string(theirs.generate(x, **greedy)[0, 2:]) for x in some]
    trial.count("Greedy translations", re.findall(r"^H-\d+\t\S+\t(.*)", output, re.M), written)
    return expected[:SENTENCES]


def compare(trial: Trial, check: str, old: Path, new: Path, texts: list[list[str]]) -> None:
    """On the tokens that both have."""
    sides = [load(old), load(new)]
    shared = [x for x in sides[0][1].symbols if x in sides[1][1]]
    places = [torch.tensor([words.indices[x] for x in shared]) for _, words in sides]
    pairs = [
        tuple(
            logits_of(model, [words.indices[x] for x in text])[:, kept]
            for (model, words), kept in zip(sides, places, strict=True)
        )
        for text in texts
    ]
    sizes = " to ".join(f"{len(words):,}" for _, words in sides)
    trial.logits(pairs, f"{check}, from {sizes} tokens: the old logits")


def vocabulary(trial: Trial, sentences: list[list[int]]) -> None:
    data, trimmed, extended = trial.args.data, trial.folder / "trimmed", trial.folder / "extended"
    texts = [data / "train.en", data / "train.de", trial.args.text]
    tool("vocab", trial.checkpoint, "--trim-to", *texts, "--out", trimmed)
    czech = ["--extend-to", data / "train.cs", "--subwords", 2000]
    tool("vocab", trimmed / "model.pt", *czech, "--out", extended)
    dictionary = load(trial.imported)[1]
    spelt = [[dictionary[x] for x in ids] for ids in sentences]
    compare(trial, "Trimmed", trial.imported, trimmed, spelt)
    compare(trial, "Extended", trimmed, extended, spelt)
    sides = [prepared(model, data / "test.cs") for model in (trimmed, extended)]
    before, after = (sum(x.count(3) for x in side) / sum(map(len, side)) for side in sides)
    shares = f"{before:.2%} before, {after:.2%} after"
    trial.report("`<unk>` in held-out Czech", shares, after < MOST_UNKNOWN)
    tool("export", extended / "model.pt", "--out", out := trial.folder / "served")
    lines = [line.strip() for line in read_lines(find(data / "test.cs"))]
    served = transformers.AutoTokenizer.from_pretrained(out)(lines).input_ids
    trial.count("Czech ids of its exported tokenizer", [ids[1:] for ids in served], sides[1])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has train.{en,de,cs} and test.{en,cs}")
    parser.add_argument("--stand-ins", action="store_true")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    args, passed = parser.parse_args(), True
    args.text = find(args.data / "test.en")
    torch.set_grad_enabled(False)
    logging.disable(logging.INFO)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    print("| Model | Check | Result |\n|---|---|---|")
    for kind in args.models:
        name, *pair = MODELS[kind]
        with tempfile.TemporaryDirectory() as folder:
            if args.stand_ins:
                pieces = cached_file("FacebookAI/xlm-roberta-base", stand_ins.PIECES)
                stand_ins.write(kind, Path(pieces), Path(name := f"{folder}/published"))
            trial = Trial(name, Path(folder), args)
            trial.label = f"{kind}'s stand-in" if args.stand_ins else trial.label
            sentences = against_transformers(trial, *pair)
            trial.export()
            vocabulary(trial, sentences)
        passed &= trial.passed
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
