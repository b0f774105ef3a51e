"""Every change that we make to fairseq, with its target and its reason.

`AT_IMPORT` and `ENTRIES` apply wherever fairseq is imported. So do `MENDS`, if it is the release;
they repair what is broken or slow on today's libraries and files, and change no result. `PLUGIN`
applies once the plugin is on, and `FOR_A_WHILE` within one command. A family's passes rewrite a
copy of the model, and leave the original as it is.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from typing import Any


@dataclass(frozen=True)
class Patch:
    target: str
    """`module:attribute` in fairseq."""
    wrapper: str
    """`module:function` in this package; it takes the target and returns its replacement."""
    reason: str


AT_IMPORT = {
    "dataclasses:dataclass": "Python 3.11 rejects the unhashable defaults of fairseq and hydra",
    "sys:modules": "fairseq would import torch_xla, which takes over logging and may load libtpu",
    "hydra.core.plugins:pkgutil": "it calls find_module, which Python 3.12 removed",
    "hydra._internal.utils:print_exception": "it passes keywords that Python 3.10 removed",
}
"""`compat/importing.py` makes these, since they must be in place first."""

FOR_A_WHILE = {
    "fairseq.trainer:Trainer.__new__": "a launch hands its devices and hosts to the trainer",
    "fairseq.logging.metrics:get_smoothed_values": "statistics stay on the device till then",
    "fairseq_cli.train:validate_and_save": "a stop must know whether it cuts a validation short",
    "fairseq_cli.train:Trainer": "plan and parity run a job only up to its first update",
    "fairseq.tasks:setup_task": "plan builds the model without weights",
    "fairseq.checkpoint_utils:load_checkpoint_to_cpu": "a checkpoint is adapted as it loads",
    "fairseq.checkpoint_utils:load_model_ensemble_and_task": "eval-lm gets our batches",
    "fairseq.data.data_utils:load_indexed_dataset": "export sees how a task tags a known sentence",
    "fairseq_cli.eval_lm:SequenceScorer": "eval-lm scores on the devices",
    "fairseq.criterions.*.forward": "a subclass that calls it gets the objective's result",
    **dict.fromkeys(
        (f"fairseq.*:{name}" for name in ("int", "float", "len", "max", "min", "math")),
        "in a trace of a user's job, a number may be a tensor",
    ),
    "fairseq.*:is_xla_tensor": "a user's job takes the branches for a GPU",
    "fairseq.*:compute_mask_indices": "a user's forward draws its masks on the devices",
    "fairseq.models.wav2vec.wav2vec2:Wav2Vec2Model.forward": "so does a subclass of this model",
    "fairseq.tasks.sentence_*:open": "a bad label is named, and a BOM or a last blank line is read",
    "fairseq.data.multilingual.multilingual_data_manager:open": "a BOM is no part of a language",
    "fairseq.modules.gumbel_vector_quantizer:F": "under --parity, both sides draw the same noise",
}
"""`replaced` makes these, and refuses any other."""

MENDS = (
    *(
        Patch(f"fairseq.{module}:np", "compat.libraries:old_numpy", "names gone from NumPy 2")
        for module in (
            "data.data_utils",
            "data.language_pair_dataset",
            "data.token_block_dataset",
            "modules.dynamic_crf_layer",
        )
    ),
    *(
        Patch(f"fairseq.{module}:xm", "compat.libraries:lazy_xla", "import it only if used")
        for module in ("utils", "distributed.utils")
    ),
    Patch(
        "fairseq.modules.transformer_layer:TransformerEncoderLayerBase.__init__",
        "compat.libraries:without_fast_path",
        "the fused encoder path calls a private torch function that has changed",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_checkpoint_to_cpu",
        "compat.safe_loading:with_allow_list",
        "torch.load refuses fairseq's checkpoints by default",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_ema_from_checkpoint",
        "compat.safe_loading:with_allow_list",
        "torch.load refuses fairseq's checkpoints by default",
    ),
    Patch(
        "fairseq.distributed.utils:_broadcast_object_slow",
        "compat.safe_loading:trusting_peers",
        "torch.load refuses the checkpoint that rank 0 passes on",
    ),
    Patch(
        "fairseq.tasks.translation_from_pretrained_bart:TranslationFromPretrainedBARTTask.__init__",
        "compat.libraries:keeping_args",
        "the task reads self.args, which its base class no longer sets",
    ),
    Patch(
        "fairseq.data.audio.audio_utils:convert_waveform",
        "compat.libraries:without_sox",
        "torchaudio has dropped sox_effects, so no audio file could be read",
    ),
    Patch(
        "fairseq.checkpoint_utils:_upgrade_state_dict",
        "compat.other_versions:of_any_version",
        "released models, and files of fairseq's git main, have keys and names that 0.12.2 lacks",
    ),
    Patch(
        "fairseq.dataclass.utils:compose",
        "compat.libraries:quickly",
        "omegaconf copies a node with all its parents, which costs each start two seconds",
    ),
    Patch(
        "fairseq.tasks.fairseq_task:FairseqTask.build_bpe",
        "compat.raw_text:or_the_folders",
        "on a prepared folder, fairseq-interactive would turn raw text into <unk>s",
    ),
)

ENTRIES = (
    Patch(
        "fairseq.utils:import_user_module",
        "compat.user_dir:finding_plugin",
        "fairseq rejects a --user-dir that is an installed, imported package",
    ),
    Patch(
        "fairseq.options:parse_args_and_arch",
        "compat.user_dir:switching_on",
        "stock's --tpu crashes, fairseq takes only one user dir, and every task takes our flags",
    ),
    Patch(
        "fairseq.dataclass.initialize:hydra_init",
        "compat.user_dir:with_plugin_keys",
        "Hydra checks keys before any user dir is read",
    ),
    Patch(
        "fairseq.dataclass.initialize:add_defaults",
        "compat.user_dir:loading_plugin_first",
        "fairseq-hydra-train launches workers before it reads the user dir",
    ),
)

PLUGIN = (
    Patch(
        "fairseq.tasks:TASK_REGISTRY",
        "family:with_our_tasks",
        "the stock names resolve to the families' subclasses",
    ),
    Patch(
        "fairseq.tasks:setup_task",
        "generation.commands:generating_on_devices",
        "under --tpu, the task of fairseq-generate or fairseq-interactive gets our search",
    ),
    Patch(
        "fairseq.dataclass.utils:override_module_args",
        "compat.command_line:with_plugin_overrides",
        "our flags reach the config under their Hydra keys",
    ),
    Patch(
        "fairseq.distributed.utils:call_main",
        "training.launch:in_one_process",
        "one process drives all devices of a host",
    ),
    Patch(
        "fairseq.trainer:Trainer.__new__",
        "training.launch:choosing_trainer",
        "fairseq-train binds the name Trainer before it reads the user dir",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_checkpoint",
        "training.resuming:from_the_newest",
        "a run never goes back behind its newest checkpoint",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_model_ensemble_and_task",
        "saving.dictionaries:checking_models",
        "another dictionary of the same size would go unnoticed",
    ),
    Patch(
        "fairseq.checkpoint_utils:save_checkpoint",
        "saving.writer:in_background",
        "the devices do not wait for the disk",
    ),
    Patch(
        "fairseq.checkpoint_utils:verify_checkpoint_directory",
        "saving.storage:checking_save_dir",
        "--save-dir may be a URL",
    ),
    *(
        Patch(
            f"fairseq.{module}:PathManager",
            "saving.storage:through_storage",
            "atomic copies, and URLs",
        )
        for module in ("checkpoint_utils", "trainer")
    ),
    Patch(
        "fairseq.data.data_utils:numpy_seed",
        "data.feeding.seeding:one_thread_at_a_time",
        "batches are made, and checkpoints named, in threads",
    ),
    Patch(
        "fairseq.data.dictionary:Dictionary.add_from_file",
        "compat.data_checks:checking_dictionary",
        "a bad line is named, and a BOM does not become part of the first token",
    ),
    Patch(
        "fairseq.data.indexed_dataset:make_dataset",
        "compat.data_checks:checking_tokens",
        "XLA raises no error for a token beyond the dictionary",
    ),
    Patch(
        "fairseq.data.language_pair_dataset:LanguagePairDataset.__init__",
        "compat.data_checks:checking_pairs",
        "sides of different lengths are named",
    ),
    Patch(
        "fairseq.sequence_generator:EnsembleModel.set_decoder_beam_size",
        "compat.translation:only_for_inference",
        "--eval-bleu leaves the beam on BART's attention, which then mixes up training's rows",
    ),
    Patch(
        "fairseq.tasks.translation:TranslationTask._inference_with_bleu",
        "compat.translation:without_language_tags",
        "--eval-bleu scores mBART's language tag as words",
    ),
    Patch(
        "fairseq.distributed.utils:get_rank",
        "training.process:also_without_a_group",
        "a model for several GPUs may ask for its rank, and one process stands for them all",
    ),
    Patch(
        "fairseq.utils:replace_unk",
        "compat.replace_unk:by_pairs",
        "--replace-unk takes a list of pairs for a list of places",
    ),
    Patch(
        "fairseq.ngram_repeat_block:NGramRepeatBlock._no_repeat_ngram",
        "generation.repeats:blocking_on_the_host",
        "without its CUDA extension, --no-repeat-ngram-size blocks nothing",
    ),
    Patch(
        "fairseq.tasks.translation:ConcatDataset",
        "compat.translation:each_part_once",
        "--upsample-primary defaults to -1, so train1.* gives a negative length",
    ),
)

_applied: set[Patch] = set()


def _locate(path: str) -> tuple[Any, str]:
    module, _, attribute = path.partition(":")
    owner = importlib.import_module(module)
    *parents, name = attribute.split(".")
    for parent in parents:
        owner = getattr(owner, parent)
    return owner, name


def apply(patches: Iterable[Patch]) -> None:
    for patch in patches:
        if patch not in _applied:
            owner, name = _locate(patch.target)
            wrapper = getattr(*_locate(f"fairseq_tpu.{patch.wrapper}"))
            setattr(owner, name, wrapper(getattr(owner, name)))
            _applied.add(patch)


def _check_listed(owner: Any, name: str) -> None:
    target = f"{owner.__module__}:{owner.__name__}." if isinstance(owner, type) else ""
    target = (f"{owner.__name__}:" if inspect.ismodule(owner) else target) + name
    if re.match(r"fairseq(_cli)?[.:]", target) and not any(
        fnmatch(target, listed) for listed in FOR_A_WHILE
    ):
        raise RuntimeError(f"{target} is not listed in {__name__}.FOR_A_WHILE")


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute of a module, a class or an object for a while."""
    _check_listed(owner, name)
    missing = object()
    original = vars(owner).get(name, missing)
    # Not setattr on an object, which torch's modules take for a new child or weight.
    is_class = isinstance(owner, type)
    assign = functools.partial(setattr, owner) if is_class else vars(owner).__setitem__
    assign(name, value)
    try:
        yield
    finally:
        if original is missing:
            delattr(owner, name)
        else:
            assign(name, original)
