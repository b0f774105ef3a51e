"""`denoising` (BART) and `multilingual_denoising` (mBART)."""

import argparse
import logging
import os
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fairseq import utils
from fairseq.data import StripTokenDataset, TokenBlockDataset, data_utils
from fairseq.data.encoders.utils import get_whole_word_mask
from fairseq.data.shorten_dataset import maybe_shorten_dataset
from fairseq.tasks.denoising import DenoisingTask
from fairseq.tasks.multilingual_denoising import MultilingualDenoisingTask

from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.bart.language_tags import check_languages, stored_languages
from fairseq_tpu.families.bart.noised_text import Format, Language, NoisedSource, NoisedText
from fairseq_tpu.families.bart.text_noise import Noise

logger = logging.getLogger(__name__)


def _format(task: Any) -> Format:
    args, dictionary = task.args, task.dictionary
    allowed = (0, 1) if args.mask_length == "subword" else (-1, 0, 1)
    if args.replace_length not in allowed:
        raise UsageError(
            f"--replace-length is {args.replace_length}; with --mask-length {args.mask_length} "
            f"it must be one of {', '.join(map(str, allowed))}"
        )
    if args.permute:
        logger.warning("--permute has no effect, in stock fairseq either; see --permute-sentences")
    noise = Noise(
        mask_index=task.mask_idx,
        vocabulary=len(dictionary),
        # GPT-2's BPE writes tokens as numbers, and this one is the full stop.
        full_stop=dictionary.index("13") if args.bpe == "gpt2" else dictionary.eos(),
        mask=args.mask,
        mask_random=args.mask_random,
        insert=args.insert,
        rotate=args.rotate,
        permute_sentences=args.permute_sentences,
        span_mean=args.poisson_lambda if args.mask_length == "span-poisson" else None,
        replace_length=args.replace_length,
    )
    flags = (getattr(args, name, False) for name in ("no_bos", "no_input_eos"))
    return Format(dictionary, noise, args.seed, *flags)


def _word_starts(task: Any) -> np.ndarray | None:
    table = get_whole_word_mask(task.args, task.dictionary)
    return None if table is None else table.numpy().astype(bool)


def _shard(task: Any, epoch: int) -> str:
    paths = utils.split_paths(task.args.data)
    return paths[(epoch - 1) % len(paths)]


def _text(task: Any, path: str, combine: bool) -> Any:
    text = data_utils.load_indexed_dataset(path, task.dictionary, task.args.dataset_impl, combine)
    if text is None:
        raise UsageError(f"there is no {path}.idx; `fairseq-tpu prepare` writes the folder")
    if getattr(text, "supports_prefetch", False):
        text.prefetch(range(len(text)))
    return text


def _blocks(task: Any, text: Any, **options: Any) -> Any:
    size, mode = task.args.tokens_per_sample - 2, task.args.sample_break_mode
    pad, eos = task.dictionary.pad(), task.dictionary.eos()
    return TokenBlockDataset(text, text.sizes, size, pad, eos, mode, **options)


class _Denoising(DenoisingTask):
    @classmethod
    def add_args(cls, parser: argparse.ArgumentParser) -> None:
        def unless_the_model_has_it(*names: str, **options: Any) -> None:
            try:
                parser.add_argument(*names, **options)
            except argparse.ArgumentError:
                parser.set_defaults(**{names[0][2:].replace("-", "_"): options["default"]})

        super().add_args(SimpleNamespace(add_argument=unless_the_model_has_it))
        parser.add_argument("--no-bos", action="store_true", help="leave <s> off source and target")
        parser.add_argument(
            "--no-input-eos", action="store_true", help="leave the closing </s> off the source"
        )

    def batch_source(self, dataset: Any, model: Any, training: bool) -> NoisedSource:
        return NoisedSource(dataset, self.dictionary)


class TpuDenoisingTask(_Denoising):
    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        args, eos = self.args, self.dictionary.eos()
        form = _format(self)
        text = _text(self, os.path.join(_shard(self, epoch), split), combine)
        text = maybe_shorten_dataset(
            StripTokenDataset(text, eos),
            split,
            args.shorten_data_split_list,
            args.shorten_method,
            args.tokens_per_sample,
            args.seed,
        )
        starts_word = None if args.mask_length == "subword" else _word_starts(self)
        language = Language(0, _blocks(self, text, document_sep_len=0), eos, starts_word)
        self.datasets[split] = NoisedText([language], form, training=split == args.train_subset)


class TpuMultilingualDenoisingTask(_Denoising, MultilingualDenoisingTask):
    @classmethod
    def setup_task(cls, args: Any, **kwargs: Any) -> Any:
        if args.langs is None:
            # So that the checkpoint records which tag is which.
            found = os.scandir(utils.split_paths(args.data)[0])
            args.langs = ",".join(sorted(entry.name for entry in found if entry.is_dir()))
        if args.shorten_method != "none":
            logger.warning("--shorten-method has no effect on this task, in stock fairseq either")
        return super().setup_task(args, **kwargs)

    def _languages(self, split: str, epoch: int, combine: bool) -> list[Language]:
        args, dictionary, folder = self.args, self.dictionary, _shard(self, epoch)
        starts_word, unsegmented = _word_starts(self), args.no_whole_word_mask_langs.split(",")
        languages = []
        for number, name in enumerate(self.langs.split(",")):
            path = os.path.join(folder, name)
            if not name or not os.path.isdir(path):
                raise UsageError(
                    f"there is no folder {path} for the language {name!r}; "
                    "correct --langs, or run `fairseq-tpu prepare multilingual`"
                )
            blocks = _blocks(self, _text(self, os.path.join(path, split), combine))
            end = dictionary.index(f"[{name}]") if args.add_lang_token else dictionary.eos()
            word_starts = None if name in unsegmented else starts_word
            languages.append(Language(number, blocks, end, word_starts))
        return languages

    def load_dataset(
        self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any
    ) -> None:
        names, form = self.langs.split(","), _format(self)
        if split == self.args.train_subset:
            languages = self._languages(split, epoch, combine)
            sizes = np.array([len(language.blocks) for language in languages], float)
            shares = self._get_sample_prob(sizes)
            by_name = dict(zip(names, shares.round(4).tolist(), strict=True))
            logger.info("shares of an epoch: %s", by_name)
            # As in a run that was never stopped, which loads data in one folder only once.
            loaded_in = epoch if self.has_sharded_data(split) else 1
            ratios = shares * sizes.sum() / sizes
            self.datasets[split] = NoisedText(languages, form, True, ratios, loaded_in)
            self.datasets[split].set_epoch(epoch)
            return
        suffixes = [f"_{name}" for name in names if split.endswith(f"_{name}")]
        split = split.removesuffix(max(suffixes, key=len, default=""))
        languages = self._languages(split, epoch, combine)
        self.datasets[split] = NoisedText(languages, form, training=False, shuffled_in=epoch)
        for name, language in zip(names, languages, strict=True):
            self.datasets[f"{split}_{name}"] = NoisedText([language], form, training=False)

    def parts_of(self, subset: str) -> list[str]:
        """The subsets that are reported beside `subset`."""
        names = (f"{subset}_{name}" for name in self.langs.split(","))
        return [name for name in names if name in self.datasets]

    def adapt_checkpoint(self, state: dict[str, Any], path: str) -> None:
        """Languages may be added at the end. Their tags come before <mask>, the last entry."""
        stored, languages = stored_languages(state), self.langs.split(",")
        if not stored or not self.args.add_lang_token:
            return
        check_languages(languages[: len(stored)], stored, path, given=languages)
        weights = state["model"]
        size, width = weights["encoder.embed_tokens.weight"].shape
        tags = torch.randn(len(languages) - len(stored), width) * width**-0.5
        for name, weight in weights.items():
            if name.endswith(("embed_tokens.weight", "output_projection.weight")):
                weights[name] = torch.cat([weight[: size - 1], tags.to(weight), weight[size - 1 :]])
