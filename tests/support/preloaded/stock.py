"""fairseq without the plugin, and the libraries that are slow to import."""

import fairseq_cli.train  # noqa: F401
import functorch.compile  # noqa: F401
import jax  # noqa: F401
import torch._inductor.fx_passes.post_grad  # noqa: F401
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf

import support.commands  # noqa: F401

# The first config fills the caches of Hydra's parser and of `inspect`.
_words = ["data", "--arch", "transformer", "--optimizer", "adam"]
convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser(), _words))
