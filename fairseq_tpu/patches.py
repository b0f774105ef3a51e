"""Every change that we make to fairseq, with its target and its reason.

`MENDS` apply wherever fairseq is imported, and only repair what is broken on today's Python,
NumPy and torch. `PLUGIN` applies under `--user-dir fairseq_tpu`. The repairs to hydra, and those
that must be in place before fairseq can be imported at all, are in `compat/importing.py`.
"""

import importlib
import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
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
        "fairseq.utils:import_user_module",
        "args",
        "compat.user_dir:finding_plugin",
        "fairseq rejects a --user-dir that is an installed, imported package",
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
        "fairseq.options:parse_args_and_arch",
        "parser input_args parse_known suppress_defaults modify_parser",
        "command_line:with_plugin_flags",
        "every task takes our flags",
    ),
    Patch(
        "fairseq.dataclass.utils:override_module_args",
        "args",
        "command_line:with_plugin_overrides",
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
        "training.seeding:one_thread_at_a_time",
        "batches are made, and checkpoints named, in threads",
    ),
    Patch(
        "fairseq.data.dictionary:Dictionary.add_from_file",
        "self f",
        "data_checks:checking_dictionary",
        "a bad line is named, and a BOM does not become part of the first token",
    ),
    Patch(
        "fairseq.data.indexed_dataset:make_dataset",
        "path impl fix_lua_indexing dictionary",
        "data_checks:checking_tokens",
        "XLA raises no error for a token beyond the dictionary",
    ),
    Patch(
        "fairseq.data.language_pair_dataset:LanguagePairDataset.__init__",
        None,
        "data_checks:checking_pairs",
        "sides of different lengths are named",
    ),
    Patch(
        "fairseq.sequence_generator:EnsembleModel.set_decoder_beam_size",
        "self beam_size",
        "compat.translation:only_for_inference",
        "--eval-bleu leaves the beam on BART's attention, which then mixes up training's rows",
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


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow an attribute of a module or an object for a moment."""
    missing = object()
    original = vars(owner).get(name, missing)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if original is missing:
            del vars(owner)[name]
        else:
            vars(owner)[name] = original
