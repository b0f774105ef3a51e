"""Print what a CTC model hears in recordings of any length, and its error rates."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from torch import Tensor
from tqdm import tqdm

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.audio_files import UnreadableError
from fairseq_tpu.families.speech.backbone import backbone_of, without_head
from fairseq_tpu.families.speech.ctc import letter_scores
from fairseq_tpu.families.speech.decoding import GreedyDecoder, LanguageModel, NgramDecoder
from fairseq_tpu.families.speech.inference import Inference
from fairseq_tpu.families.speech.references import ErrorRates, Recording
from fairseq_tpu.families.speech.windows import Window
from fairseq_tpu.hub.loading import Loaded, name_of, post_process_of
from fairseq_tpu.modules.static_model import StaticModel

Decoder = GreedyDecoder | NgramDecoder


class LetterScores:
    """Log-probabilities, as [frame, letter]."""

    def on_host(self, model: Any, source: Tensor) -> Tensor:
        output = model(source=source, padding_mask=None)
        return model.get_normalized_probs(output, log_probs=True)[:, 0]

    def on_device(self, model: StaticModel, batch: dict[str, Tensor]) -> Tensor:
        return letter_scores(model, batch)[0].log_softmax(dim=-1)


def decoder_for(loaded: Loaded, language_model: LanguageModel | None) -> Decoder:
    model = loaded.model
    if backbone_of(without_head(model)) is None or without_head(model) is model:
        raise UsageError(
            f"--arch {name_of(loaded.cfg.model)} has no head for CTC; fine-tune it as wav2vec_ctc "
            "or hubert_ctc first"
        )
    letters, style = loaded.task.target_dictionary, post_process_of(loaded.cfg)
    if language_model:
        return NgramDecoder(letters, style, language_model)
    return GreedyDecoder(letters, style)


def transcribe(
    recordings: Sequence[Recording], inference: Inference, decoder: Decoder, word_times: bool
) -> list[str]:
    """Returns the problem of each recording that cannot be read."""
    failures: dict[int, str] = {}
    progress = tqdm(total=len(recordings), unit=" recordings", delay=5, disable=None)

    def windows() -> Iterator[Window]:
        for number, recording in enumerate(recordings):
            try:
                yield from inference.windows(number, recording.blocks())
            except UnreadableError as error:
                failures[number] = str(error)
                yield Window(number, np.zeros(0, np.float32), slice(None))

    rates, frame_seconds = ErrorRates(), inference.hop / inference.sample_rate
    for number, scores in inference(LetterScores(), windows()):
        recording, words = recordings[number], list(decoder(x.numpy() for x in scores))
        progress.update()
        if number in failures:
            tqdm.write(f"skipping: {failures[number]}", sys.stderr)
            continue
        heard = [word.text for word in words]
        if word_times:
            for text, start, stop in words:
                times = f"{start * frame_seconds:.2f}\t{stop * frame_seconds:.2f}"
                tqdm.write(f"{recording.path}\t{times}\t{text}")
        else:
            tqdm.write(f"{recording.path}\t{' '.join(heard)}")
        if recording.reference is not None:
            rates.add(heard, recording.reference.split())
    progress.close()
    if rates.words:
        print(rates)
    return list(failures.values())
