"""What a family says about one class of transformers, for both directions."""

import abc
import importlib
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
import transformers
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from torch import Tensor

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.table import Table, as_flags

Weights = dict[str, Tensor]

SPARE_VERSION = 1
OUR_SPARES = "fairseq_only.safetensors"
"""In an exported folder: our weights that transformers has no place for."""

_TOLERANCE = 1e-3


@dataclass
class Incoming:
    name: str
    """On the hub, or of a folder."""
    model: Any
    weights: Weights
    our_spares: Weights
    folder: Path
    description: dict[str, Any]
    """What is stored in the folder's `fairseq_tpu.json`."""
    their_spares: Weights = field(default_factory=dict)
    advice: dict[str, list[str]] = field(default_factory=dict)
    """Flags, by what they are for."""

    @property
    def config(self) -> Any:
        return self.model.config

    def advise(self, purpose: str, settings: dict[str, Any]) -> None:
        self.advice[purpose] = as_flags(settings)


@dataclass(frozen=True)
class TokenizerFlags:
    source_lang: str | None = None
    target_lang: str | None = None
    pretokenized: bool = False


@dataclass
class Outgoing:
    model: Any
    task: Any
    cfg: Any
    flags: TokenizerFlags
    folders: list[Path]
    """Where its tokenizer may lie."""
    is_as_imported: bool
    imported: Weights
    """Their weights that the import has kept aside."""


class Bridge(abc.ABC):
    architecture: str
    """The name of their class."""
    table: Table
    imports = True

    @property
    def their_class(self) -> Any:
        return getattr(transformers, self.architecture)

    @abc.abstractmethod
    def fits(self, job: Outgoing) -> bool:
        """Whether that model should become this class."""

    def bring_in(self, job: Incoming) -> Any:
        """If it `imports`: write the dictionaries, adapt their weights, and return our config."""
        raise NotImplementedError

    @abc.abstractmethod
    def send_out(self, job: Outgoing, weights: Weights, folder: Path) -> dict[str, Any]:
        """Write the tokenizer, complete the renamed weights, and return their config."""

    def finish_import(self, job: Incoming, state: dict[str, Any], task: Any) -> None:  # noqa: B027
        """The checkpoint is about to be saved."""

    @abc.abstractmethod
    def outputs(self, ours: Any, theirs: Any) -> tuple[Tensor, Tensor]:
        """Of both models, for one small input."""

    def check(self, ours: Any, theirs: Any) -> None:
        """An option that no table knows must not change the model in silence."""
        with torch.no_grad(), torch.random.fork_rng():
            torch.manual_seed(1)
            mine, its = self.outputs(ours.eval(), theirs.eval())
        gap = float((mine - its).abs().max())
        if not gap <= _TOLERANCE * max(1.0, float(its.abs().max())):
            raise UsageError(
                f"fairseq's model and transformers' {self.architecture} differ by {gap:.2g} on "
                "the same weights and input: a weight is not finite, or the model has an option "
                "that the other side lacks"
            )
        print(f"on a test input, fairseq and transformers agree within {gap:.0e}")


def some_words(size: int, longest: int) -> Tensor:
    """One sentence, with its `<s>` and `</s>`."""
    words = torch.randint(4, size, (1, min(12, longest)))
    words[0, 0], words[0, -1] = 0, 2
    return words


def fairseq_config(data: Path, settings: dict[str, Any]) -> Any:
    """Through fairseq's own parser, so that the flags which we print are the ones that work."""
    parser = options.get_training_parser()
    # The denoising tasks and the Transformer both add --max-source-positions.
    parser._optionals.conflict_handler = "resolve"
    args = options.parse_args_and_arch(parser, [str(data), *as_flags(settings)])
    return convert_namespace_to_omegaconf(args)


def bridges() -> list[Bridge]:
    package = importlib.import_module("fairseq_tpu.families")
    modules = (f"{package.__name__}.{name}.hub" for name in package.BUILT_IN)
    found = (importlib.import_module(name).BRIDGES for name in modules if find_spec(name))
    return [bridge for of_family in found for bridge in of_family]
