"""Tiny random models in the form in which M2M-100, NLLB and mBART-50 are published.

    python benchmarks/stand_ins.py nllb sentencepiece.model FOLDER

Each has the published one's classes, tags, unused rows and decoder start, around any SentencePiece
model. They stand in where the real ones cannot be had, or are too large.
"""

import argparse
import json
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers
from sentencepiece import sentencepiece_model_pb2
from transformers.models.m2m_100.tokenization_m2m_100 import FAIRSEQ_LANGUAGE_CODES as HUNDRED
from transformers.models.mbart50.tokenization_mbart50 import FAIRSEQ_LANGUAGE_CODES as FIFTY
from transformers.models.nllb.tokenization_nllb import FAIRSEQ_LANGUAGE_CODES as TWO_HUNDRED

SPECIALS = ["<s>", "<pad>", "</s>", "<unk>"]
PIECES = "sentencepiece.bpe.model"
KINDS = ("m2m100", "nllb", "mbart50")


def _tokenizer(kind: str, folder: Path) -> tuple[Any, int]:
    """With the number of the model's embeddings."""
    model = sentencepiece_model_pb2.ModelProto.FromString((folder / PIECES).read_bytes())
    scores = {x.piece: x.score for x in model.pieces if x.type == x.NORMAL}
    rules = {"_spm_precompiled_charsmap": model.normalizer_spec.precompiled_charsmap}
    if kind == "m2m100":  # Its dictionary has an order of its own.
        ids = {token: n for n, token in enumerate([*SPECIALS, *sorted(scores)])}
        (folder / "vocab.json").write_text(json.dumps(ids))
        paths = (str(folder / name) for name in ("vocab.json", PIECES))
        tags = [f"__{language}__" for language in HUNDRED["m2m100"]]
        tokenizer = transformers.M2M100Tokenizer(*paths, additional_special_tokens=tags)
        return tokenizer, len(ids) + len(tags) + 8
    if kind == "mbart50":
        tokens = [*SPECIALS, *scores, *FIFTY, "<mask>"]
        vocab = [(token, scores.get(token, 0.0)) for token in tokens]
        return transformers.MBart50Tokenizer(vocab, **rules), len(tokens)
    # NLLB's class knows only BPE, so a unigram model's pieces are merged by their scores.
    model.trainer_spec.model_type = model.trainer_spec.BPE
    (folder / PIECES).write_bytes(model.SerializeToString())
    ids = {token: n for n, token in enumerate([*SPECIALS, *scores, *TWO_HUNDRED, "<mask>"])}
    cuts = ((x[:n], x[n:]) for x in sorted(scores, key=lambda x: -scores[x]) for n in range(len(x)))
    merges = [(left, right) for left, right in cuts if left in scores and right in scores]
    return transformers.NllbTokenizer(ids, merges, **rules), len(ids) + 2


def write(kind: str, pieces: Path, folder: Path, width: int = 16, spread: float = 0.3) -> None:
    """With that `spread`, a random model's translations depend on its source."""
    folder.mkdir(parents=True)
    shutil.copyfile(pieces, folder / PIECES)
    tokenizer, size = _tokenizer(kind, folder)
    settings = {"vocab_size": size, "d_model": width, "scale_embedding": True, "init_std": spread}
    for side in ("encoder", "decoder"):
        sizes = {"layers": 2, "ffn_dim": 4 * width, "attention_heads": 4, "layerdrop": 0.0}
        settings |= {f"{side}_{name}": value for name, value in sizes.items()}
    name = "MBart" if kind == "mbart50" else "M2M100"
    architecture = getattr(transformers, f"{name}ForConditionalGeneration")
    torch.manual_seed(0)
    model = architecture(architecture.config_class(decoder_start_token_id=2, **settings))
    with torch.no_grad():  # Or the tied output layer would repeat each token.
        model.get_input_embeddings().weight.mul_(width**-0.5)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=KINDS)
    parser.add_argument("pieces", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--spread", type=float, default=0.3, help="of the random weights")
    write(**vars(parser.parse_args()))
