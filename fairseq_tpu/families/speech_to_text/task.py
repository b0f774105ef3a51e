"""`speech_to_text`, with every problem of its manifests named by file and line."""

import contextlib
import importlib.util
import io
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from fairseq.data.audio import audio_utils, speech_to_text_dataset
from fairseq.tasks.speech_to_text import SpeechToTextTask

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.clips import measured
from fairseq_tpu.files.text_files import all_lines, whole_number

logger = logging.getLogger(__name__)

_NEEDED = ("id", "audio", "n_frames", "tgt_text")
_WINDOW_MS, _HOP_MS, _BANKS = 25, 10, 80
"""Of the filter banks that fairseq computes from audio."""

Rows = dict[int, dict[str, str]]
"""By their line's number."""


def _read_rows(manifest: Path) -> Rows:
    if not manifest.is_file():
        raise UsageError(f"there is no manifest {manifest}")
    lines = all_lines(manifest, lone_returns=True)
    columns = next(lines, "").split("\t")
    if missing := [name for name in _NEEDED if name not in columns]:
        raise UsageError(f"{manifest}, line 1: it names no column {', '.join(missing)}")
    rows = {}
    for number, line in enumerate(lines, 2):
        if not line:
            continue
        row = dict(zip(columns, fields := line.split("\t"), strict=False))
        if any(name not in row for name in _NEEDED):
            raise UsageError(
                f"{manifest}, line {number}: there are {len(fields)} columns, and line 1 names "
                f"{len(columns)}; tabs separate them"
            )
        frames = whole_number(row["n_frames"].strip())
        if frames is None or not 0 <= frames < 2**31:
            raise UsageError(
                f"{manifest}, line {number}: n_frames is {row['n_frames'][:40]!r}, which is no "
                "number of frames"
            )
        if any(fields[len(columns) :]):
            logger.warning(
                "%s, line %d: what follows the last column is left out", manifest, number
            )
        rows[number] = row | {"n_frames": str(frames)}
    if not rows:
        raise UsageError(f"{manifest} lists no clips")
    return rows


class Utterances(speech_to_text_dataset.SpeechToTextDataset):
    def __init__(
        self, manifest: Path, split: str, training: bool, cfg: Any, **options: Any
    ) -> None:
        rows = _read_rows(manifest)
        self.manifest, self._numbers = manifest, np.array(list(rows))

        def column(name: str) -> list[str]:
            return [row.get(name, "") for row in rows.values()]

        self.audio_paths = [Path(cfg.audio_root, name).as_posix() for name in column("audio")]
        if cfg.prepend_tgt_lang_tag or cfg.prepend_bos_and_append_tgt_lang_tag:
            tags = map(self.LANG_TAG_TEMPLATE.format, column("tgt_lang"))
            self._check_known(tags, options["tgt_dict"], cfg.vocab_filename)
        if options["speaker_to_id"] is not None:
            self._check_known(column("speaker"), options["speaker_to_id"], cfg.speaker_set_filename)
        others = ("src_text", "tgt_text", "speaker", "src_lang", "tgt_lang", "id")
        options |= {f"{name}s": column(name) for name in others}
        stated = list(map(int, column("n_frames")))
        super().__init__(split, training, cfg, self.audio_paths, stated, **options)
        self._check_transforms()
        self._width = self._shape(0)[1:]
        self.measured = measured(np.array(stated), self._measure, self.describe, "frames")
        """Shapes hold these. fairseq batches by `n_frames`, which are the manifest's."""

    def _check_known(self, values: Any, known: Any, where: str) -> None:
        for number, value in zip(self._numbers, values, strict=True):
            if value not in known:
                raise UsageError(f"{self.manifest}, line {number}: {where} lacks {value!r}")

    def _check_transforms(self) -> None:
        transforms = getattr(self.feature_transforms, "transforms", ())
        warps = any(getattr(transform, "time_warp_w", 0) for transform in transforms)
        if warps and not importlib.util.find_spec("cv2"):
            raise UsageError("SpecAugment's time_warp_W needs opencv-python; install it, or set 0")

    def describe(self, index: int) -> str:
        return f"{self.audio_paths[index]} ({self.manifest}, line {self._numbers[index]})"

    @contextlib.contextmanager
    def _reading(self, index: int) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise UsageError(
                f"{self.describe(index)} does not exist; correct the line, or audio_root"
            ) from None
        except Exception as error:  # NumPy, libsndfile and the transforms each have their own.
            raise UsageError(f"{self.describe(index)} cannot be read: {error!r}") from None

    def _shape(self, index: int) -> tuple[int, ...]:
        """Before any transform, and without decoding."""
        with self._reading(index):
            path, span = audio_utils.parse_path(self.audio_paths[index])
            if span:
                data = audio_utils.read_from_stored_zip(path, *span)
                if audio_utils.is_npy_data(data):
                    return np.load(io.BytesIO(data)).shape
            elif path.endswith(".npy"):
                return np.load(path, mmap_mode="r").shape
            with io.BytesIO(data) if span else open(path, "rb") as file:
                audio = soundfile.info(file)
        if self.cfg.use_audio_input:
            return (-(-audio.frames * self.cfg.use_sample_rate // audio.samplerate),)
        window, hop = (audio.samplerate * ms // 1000 for ms in (_WINDOW_MS, _HOP_MS))
        return max(0, (audio.frames - window) // hop + 1), _BANKS

    def _measure(self, index: int) -> int:
        found = self._shape(index)
        if found[1:] != self._width:
            raise UsageError(
                f"{self.describe(index)} has the shape {list(found)}, and {self.describe(0)} has "
                f"{list(self._shape(0))}; all need the same features for each frame"
            )
        return found[0]

    def get_tokenized_tgt_text(self, index: int) -> str:
        """With the spaces that the dictionary will see, so that `tgt_lens` is never too small."""
        return " ".join(super().get_tokenized_tgt_text(index).split())

    def __getitem__(self, index: int) -> Any:
        with self._reading(index):
            item = super().__getitem__(index)
        if not item.source.isfinite().all():
            raise UsageError(f"{self.describe(index)} holds NaN or infinity; compute it again")
        return item


class _Creator(speech_to_text_dataset.SpeechToTextDatasetCreator):
    @classmethod
    def _from_tsv(
        cls, root: str, cfg: Any, split: str, tgt_dict: Any, training: bool, *others: Any
    ) -> Utterances:
        names = ("pre_tokenizer", "bpe_tokenizer", "n_frames_per_step", "speaker_to_id")
        options = dict(zip(names, others, strict=True), tgt_dict=tgt_dict)
        return Utterances(Path(root, f"{split}.tsv"), split, training, cfg, **options)


class TpuSpeechToTextTask(SpeechToTextTask):
    @classmethod
    def setup_task(cls, args: Any, **kwargs: Any) -> Any:
        try:
            return super().setup_task(args, **kwargs)
        except (FileNotFoundError, ValueError) as error:
            raise UsageError(f"{error} (see --config-yaml and --train-subset)") from None

    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        args = self.args
        self.datasets[split] = _Creator.from_tsv(
            *(args.data, self.data_cfg, split, self.tgt_dict),
            *(self.build_tokenizer(args), self.build_bpe(args)),
            is_train_split=split.startswith("train"),
            epoch=epoch,
            seed=args.seed,
            speaker_to_id=self.speaker_to_id,
        )
