"""`translation_from_pretrained_bart`, with its `--langs` checked."""

import functools
import logging
from typing import Any

from fairseq.tasks.translation_from_pretrained_bart import TranslationFromPretrainedBARTTask

from fairseq_tpu.data.sources.tokens import TokenSource
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.bart.language_tags import check_languages, stored_languages

logger = logging.getLogger(__name__)


@functools.cache
def _warn_of_missing_tag(language: str, langs: str) -> None:
    logger.warning(
        "the language %r has no tag in --langs %s, so its sentences are tagged <unk>, as in stock "
        "fairseq. For a pretrained tag, name the data's languages as in pretraining.",
        language,
        langs,
    )


class TpuTranslationFromPretrainedBARTTask(TranslationFromPretrainedBARTTask):
    def __init__(self, args: Any, src_dict: Any, tgt_dict: Any) -> None:
        if not args.langs:
            raise UsageError("this task needs --langs: the pretraining's languages, in its order")
        super().__init__(args, src_dict, tgt_dict)

    def build_model(self, cfg: Any, from_checkpoint: bool = False) -> Any:
        if from_checkpoint and getattr(cfg, "langs", None):
            check_languages(self.langs, cfg.langs.split(","), "the checkpoint")
        return super().build_model(cfg, from_checkpoint)

    def adapt_checkpoint(self, state: dict[str, Any], path: str) -> None:
        if (stored := stored_languages(state)) is not None:
            check_languages(self.langs, stored, path)

    def batch_source(self, dataset: Any, model: Any, training: bool) -> TokenSource:
        # Not earlier, so that a short --langs first meets the error that shows the right one.
        for language in (self.cfg.source_lang, self.cfg.target_lang):
            if language not in self.langs:
                _warn_of_missing_tag(language, ",".join(self.langs))
        return TokenSource(dataset, self.tgt_dict)
