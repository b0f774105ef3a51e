"""`audio_pretraining` and `audio_finetuning`."""

import logging
from pathlib import Path
from typing import Any

from fairseq.data import AddTargetDataset, BinarizedAudioDataset
from fairseq.data.text_compressor import TextCompressionLevel, TextCompressor
from fairseq.models.wav2vec import Wav2VecCtc
from fairseq.tasks.audio_finetuning import AudioFinetuningTask, LabelEncoder, label_len_fn
from fairseq.tasks.audio_pretraining import AudioPretrainingTask

from fairseq_tpu.data.sources.any_batch import AnySource
from fairseq_tpu.data.sources.source import Source
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.backbone import backbone_of, without_head
from fairseq_tpu.families.speech.clips import Clips
from fairseq_tpu.families.speech.sources import LabelledSource
from fairseq_tpu.family import SourceFactory

logger = logging.getLogger(__name__)


class _Speech:
    cfg: Any

    def _compression(self) -> Any:
        return TextCompressionLevel[str(self.cfg.text_compression_level)]

    def _clips(self, split: str, task_cfg: Any) -> Any:
        options = {
            "sample_rate": task_cfg.sample_rate,
            "max_sample_size": self.cfg.max_sample_size,
            "min_sample_size": self.cfg.min_sample_size,
            "pad": task_cfg.labels is not None or task_cfg.enable_padding,
            "normalize": task_cfg.normalize,
        }
        if getattr(task_cfg, "binarized_dataset", False):
            return BinarizedAudioDataset(self.cfg.data, split, **options)
        manifest = Path(self.cfg.data, f"{split}.tsv")
        return Clips(manifest, TextCompressor(self._compression()), **options)


class TpuAudioPretrainingTask(_Speech, AudioPretrainingTask):
    def build_model(self, model_cfg: Any, from_checkpoint: bool = False) -> Any:
        name = getattr(model_cfg, "_name", None) or getattr(model_cfg, "arch", None)
        if name in ("wav2vec_ctc", "wav2vec_seq2seq"):
            raise UsageError(
                f"{name} needs a dictionary, which --task audio_pretraining no longer loads; "
                "use --task audio_finetuning --labels ltr"
            )
        return super().build_model(model_cfg, from_checkpoint)

    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        self.datasets[split] = self._clips(split, task_cfg or self.cfg)


class TpuAudioFinetuningTask(_Speech, AudioFinetuningTask):
    def load_dataset(self, split: str, task_cfg: Any = None, **kwargs: Any) -> None:
        task_cfg = task_cfg or self.cfg
        if task_cfg.labels is None:
            raise UsageError("fine-tuning needs --labels, as in --labels ltr")
        clips = self._clips(split, task_cfg)
        if not isinstance(clips, Clips):
            return AudioFinetuningTask.load_dataset(self, split, task_cfg, **kwargs)
        dictionary = self.target_dictionary
        self.datasets[split] = AddTargetDataset(
            clips,
            clips.labels(Path(self.cfg.data, f"{split}.{task_cfg.labels}")),
            dictionary.pad(),
            dictionary.eos(),
            batch_targets=True,
            process_label=LabelEncoder(dictionary),
            label_len_fn=label_len_fn,
            add_to_input=task_cfg.autoregressive,
            text_compression_level=self._compression(),
        )


def pretraining_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    if (backbone := backbone_of(model)) is None:
        return AnySource(dataset)
    source = backbone.pretraining_source(task, dataset, training)
    if training and (task.cfg.precompute_mask_indices or task.cfg.inferred_w2v_config):
        logger.warning(
            "precompute_mask_indices and inferred_w2v_config have no effect: masks follow the "
            f"model's config (mask_prob {model.mask_prob}, mask_channel_prob "
            f"{model.mask_channel_prob})"
        )
    return source


def labelled_source(task: Any, dataset: Any, model: Any, training: bool) -> Source:
    if not isinstance(model, Wav2VecCtc) or (backbone := backbone_of(without_head(model))) is None:
        return AnySource(dataset)
    if training and model.cfg.mask_dropout:
        logger.warning("--mask-dropout has no effect in fine-tuning, in stock fairseq either")
    letters = [len(dataset.get_label(index).split()) for index in range(len(dataset))]
    masked = training and model.w2v_encoder.apply_mask
    return LabelledSource(dataset, dataset.dataset, backbone, masked, letters)


TASKS: dict[str, type] = {
    "audio_pretraining": TpuAudioPretrainingTask,
    "audio_finetuning": TpuAudioFinetuningTask,
}
SOURCES: dict[type, SourceFactory] = {
    AudioPretrainingTask: pretraining_source,
    AudioFinetuningTask: labelled_source,
}
