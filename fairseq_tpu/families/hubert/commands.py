"""`fairseq-tpu prepare units`."""

import argparse
from pathlib import Path
from typing import Any

from fairseq_tpu.config.arguments import positive
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech import commands as speech

_WINDOW_SECONDS = 40
"""Over the longest clip of `prepare audio`, and of LibriSpeech."""


def _units(args: argparse.Namespace) -> None:
    if bool(args.model) != bool(args.layer):
        raise UsageError("--model and --layer go together; with neither, units come from MFCCs")
    if args.model and args.sample_rate:
        raise UsageError("--sample-rate is for MFCCs; a model has its own")
    has_model_flags = speech.asks_for_devices(args) or args.data or args.user_dir or args.window
    if has_model_flags and not args.model:
        raise UsageError(
            "MFCCs are computed on the host. Give --model and --layer, or leave out the flags for "
            "a model and its devices."
        )

    from fairseq_tpu.families.hubert.features import LayerFeatures, Mfccs, cut_after_layer
    from fairseq_tpu.families.hubert.units import find_manifests, prepare_units
    from fairseq_tpu.families.speech.inference import Inference
    from fairseq_tpu.hub.loading import load_model

    manifests = find_manifests(args.folder)
    if not args.model:
        features = Mfccs(args.sample_rate or 16000)
        prepare_units(manifests, args.out, features, args.clusters or 100, args.seed)
        return
    loaded = load_model(args.model, args.data, args.user_dir)
    encoder, window = cut_after_layer(loaded, args.layer), args.window or _WINDOW_SECONDS
    with speech.chosen_devices(args) as devices:
        layer = LayerFeatures(Inference(encoder, loaded.task.cfg, window, devices, args.bf16))
        prepare_units(manifests, args.out, layer, args.clusters or 500, args.seed)


def add_parsers(commands: Any, kinds: Any) -> None:
    summary = "HuBERT's units, by k-means over MFCCs or over a model's layer"
    parser = kinds.add_parser("units", help=summary, description=f"Label clips with {summary}.")
    parser.add_argument("folder", type=Path, help="has train.tsv, as from `prepare audio`")
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_argument(
        "--clusters", type=positive, metavar="K", help="(default: 100, or 500 with --model)"
    )
    parser.add_argument("--seed", type=positive, default=1, metavar="N", help="(default: 1)")
    parser.add_argument(
        "--sample-rate", type=positive, metavar="HZ", help="the clips', for MFCCs (default: 16000)"
    )
    parser.add_argument(
        "--model",
        metavar="CHECKPOINT",
        help="of HuBERT, wav2vec 2.0 or data2vec, fine-tuned or not",
    )
    parser.add_argument(
        "--layer", type=positive, metavar="N", help="of its Transformer, counted from 1"
    )
    parser.add_argument(
        "--window",
        type=speech.seconds,
        metavar="SECONDS",
        help=f"the model hears longer clips in overlapping windows (default: {_WINDOW_SECONDS})",
    )
    speech.add_model_flags(parser)
    parser.set_defaults(run=_units)
