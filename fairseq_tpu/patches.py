"""Every change that we make to fairseq, with its target and its reason.

`AT_IMPORT` and `MENDS` apply wherever fairseq is imported, and only repair what is broken on
today's Python, NumPy and torch. `PLUGIN` applies once the plugin is on, and `FOR_A_WHILE` within
one command. What a family's passes change is a copy of the model, and not fairseq.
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
    parameters: str | None
    """The target's parameter names, or None if it is no function."""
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
    "fairseq.tasks:setup_task": "plan builds the model without weights, and generation begins",
    "fairseq.checkpoint_utils:load_checkpoint_to_cpu": "a checkpoint is adapted as it loads",
    "fairseq.checkpoint_utils:load_model_ensemble_and_task": "eval-lm gets our batches",
    "fairseq_cli.eval_lm:SequenceScorer": "eval-lm scores on the devices",
    "fairseq.criterions.*.forward": "a subclass that calls it gets the objective's result",
    "fairseq.criterions.*.compute_accuracy": "it selects by a mask",
    "fairseq.tasks.sentence_*:open": "a bad label is named, and a BOM or a last blank line is read",
    "fairseq.data.multilingual.multilingual_data_manager:open": "a BOM is no part of a language",
    "fairseq.modules.gumbel_vector_quantizer:F": "under --parity, both sides draw the same noise",
}
"""`replaced` makes these, and refuses any other."""

MENDS = (
    *(
        Patch(f"fairseq.{module}:np", None, "compat.libraries:old_numpy", "names gone from NumPy 2")
        for module in (
            "data.data_utils",
            "data.language_pair_dataset",
            "data.token_block_dataset",
            "modules.dynamic_crf_layer",
        )
    ),
    *(
        Patch(f"fairseq.{module}:xm", None, "compat.libraries:lazy_xla", "import it only if used")
        for module in ("utils", "distributed.utils")
    ),
    Patch(
        "fairseq.modules.transformer_layer:TransformerEncoderLayerBase.__init__",
        "self cfg return_fc",
        "compat.libraries:without_fast_path",
        "the fused encoder path calls a private torch function that has changed",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_checkpoint_to_cpu",
        "path arg_overrides load_on_all_ranks",
        "compat.safe_loading:with_allow_list",
        "torch.load refuses fairseq's checkpoints by default",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_ema_from_checkpoint",
        "fpath",
        "compat.safe_loading:with_allow_list",
        "torch.load refuses fairseq's checkpoints by default",
    ),
    Patch(
        "fairseq.distributed.utils:_broadcast_object_slow",
        "obj src_rank group dist_device",
        "compat.safe_loading:trusting_peers",
        "torch.load refuses the checkpoint that rank 0 passes on",
    ),
    Patch(
        "fairseq.tasks.translation_from_pretrained_bart:TranslationFromPretrainedBARTTask.__init__",
        "self args src_dict tgt_dict",
        "compat.libraries:keeping_args",
        "the task reads self.args, which its base class no longer sets",
    ),
    Patch(
        "fairseq.data.audio.audio_utils:convert_waveform",
        "waveform sample_rate normalize_volume to_mono to_sample_rate",
        "compat.libraries:without_sox",
        "torchaudio has dropped sox_effects, so no audio file could be read",
    ),
    Patch(
        "fairseq.utils:import_user_module",
        "args",
        "compat.user_dir:finding_plugin",
        "fairseq rejects a --user-dir that is an installed, imported package",
    ),
    Patch(
        "fairseq.options:parse_args_and_arch",
        "parser input_args parse_known suppress_defaults modify_parser",
        "compat.user_dir:switching_on",
        "stock's --tpu crashes, fairseq takes only one user dir, and every task takes our flags",
    ),
    Patch(
        "fairseq.dataclass.initialize:hydra_init",
        "cfg_name",
        "compat.user_dir:with_plugin_keys",
        "Hydra checks keys before any user dir is read",
    ),
    Patch(
        "fairseq.dataclass.initialize:add_defaults",
        "cfg",
        "compat.user_dir:loading_plugin_first",
        "fairseq-hydra-train launches workers before it reads the user dir",
    ),
)

PLUGIN = (
    Patch(
        "fairseq.tasks:TASK_REGISTRY",
        None,
        "family:with_our_tasks",
        "the stock names resolve to the families' subclasses",
    ),
    Patch(
        "fairseq.dataclass.utils:override_module_args",
        "args",
        "compat.command_line:with_plugin_overrides",
        "our flags reach the config under their Hydra keys",
    ),
    Patch(
        "fairseq.distributed.utils:call_main",
        "cfg main kwargs",
        "training.launch:in_one_process",
        "one SPMD process drives all devices",
    ),
    Patch(
        "fairseq.trainer:Trainer.__new__",
        None,
        "training.launch:choosing_trainer",
        "fairseq-train binds the name Trainer before it reads the user dir",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_checkpoint",
        "cfg trainer passthrough_args",
        "training.resuming:from_the_newest",
        "a run never goes back behind its newest checkpoint",
    ),
    Patch(
        "fairseq.checkpoint_utils:load_model_ensemble_and_task",
        "filenames arg_overrides task strict suffix num_shards state",
        "saving.dictionaries:checking_models",
        "another dictionary of the same size would go unnoticed",
    ),
    Patch(
        "fairseq.checkpoint_utils:save_checkpoint",
        "cfg trainer epoch_itr val_loss",
        "saving.writer:in_background",
        "the devices do not wait for the disk",
    ),
    Patch(
        "fairseq.checkpoint_utils:verify_checkpoint_directory",
        "save_dir",
        "saving.storage:checking_save_dir",
        "--save-dir may be a URL",
    ),
    *(
        Patch(
            f"fairseq.{module}:PathManager",
            None,
            "saving.storage:through_storage",
            "atomic copies, and URLs",
        )
        for module in ("checkpoint_utils", "trainer")
    ),
    Patch(
        "fairseq.data.data_utils:numpy_seed",
        "seed addl_seeds",
        "feeding.seeding:one_thread_at_a_time",
        "batches are made, and checkpoints named, in threads",
    ),
    Patch(
        "fairseq.data.dictionary:Dictionary.add_from_file",
        "self f",
        "compat.data_checks:checking_dictionary",
        "a bad line is named, and a BOM does not become part of the first token",
    ),
    Patch(
        "fairseq.data.indexed_dataset:make_dataset",
        "path impl fix_lua_indexing dictionary",
        "compat.data_checks:checking_tokens",
        "XLA raises no error for a token beyond the dictionary",
    ),
    Patch(
        "fairseq.data.language_pair_dataset:LanguagePairDataset.__init__",
        None,
        "compat.data_checks:checking_pairs",
        "sides of different lengths are named",
    ),
    Patch(
        "fairseq.sequence_generator:EnsembleModel.set_decoder_beam_size",
        "self beam_size",
        "compat.translation:only_for_inference",
        "--eval-bleu leaves the beam on BART's attention, which then mixes up training's rows",
    ),
    Patch(
        "fairseq.ngram_repeat_block:NGramRepeatBlock._no_repeat_ngram",
        "self tokens lprobs bsz beam_size step",
        "generation.repeats:blocking_on_the_host",
        "without its CUDA extension, --no-repeat-ngram-size blocks nothing",
    ),
    Patch(
        "fairseq.tasks.translation:ConcatDataset",
        "datasets sample_ratios",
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


def _checked_target(patch: Patch) -> tuple[Any, str, Any]:
    advice = "fairseq_tpu needs the released fairseq 0.12.2"
    try:
        owner, name = _locate(patch.target)
        original = getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise RuntimeError(f"{patch.target} does not exist; {advice}") from error
    if patch.parameters is not None:
        found = " ".join(inspect.signature(original).parameters)
        if found != patch.parameters:
            raise RuntimeError(
                f"{patch.target} takes ({found}), not ({patch.parameters}); {advice}"
            )
    return owner, name, original


def apply(patches: Iterable[Patch]) -> None:
    """Apply each patch once, after checking that its target is what we expect."""
    for patch in patches:
        owner, name, original = _checked_target(patch)
        if patch not in _applied:
            wrapper = getattr(*_locate(f"fairseq_tpu.{patch.wrapper}"))
            setattr(owner, name, wrapper(original))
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
    assign = (
        functools.partial(setattr, owner) if isinstance(owner, type) else vars(owner).__setitem__
    )
    assign(name, value)
    try:
        yield
    finally:
        if original is missing:
            delattr(owner, name)
        else:
            assign(name, original)
