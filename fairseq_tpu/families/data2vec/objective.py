"""`model` over `data2vec_audio`: regress the masked frames on the teacher's top layers."""

import math
from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech.encoder import encode, extract, mask, stock_places, widen
from fairseq_tpu.modules.static_model import StaticModel

_ROWS, _FRAMES, _CHANNELS = range(3)
_LOGGED = ("ema_decay", "target_var", "pred_var")


def _moments(x: Tensor, counted: Tensor, axes: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """`x` less its mean, the sum of its squares, and their number."""
    count = counted.expand_as(x).sum(axes, keepdim=True).clamp(min=1)
    centred = x - (x * counted).sum(axes, keepdim=True) / count
    return centred, (centred * centred * counted).sum(axes, keepdim=True), count


def _spread(x: Tensor, counted: Tensor) -> Tensor:
    _, squares, count = _moments(x.detach(), counted, (_ROWS, _FRAMES))
    return (squares / (count - 1).clamp(min=1) + 1e-6).sqrt().mean()


def _target(cfg: Any, layers: list[Tensor], counted: Tensor) -> Tensor:
    def normalize(x: Tensor, *steps: tuple[bool, tuple[int, ...]]) -> Tensor:
        for axes in (axes for wanted, axes in steps if wanted):
            centred, squares, count = _moments(x, counted, axes)
            x = centred * torch.rsqrt(squares / count + 1e-5)
        return x

    # Only these two norms turn fairseq's tensors. Without them its "frames" are the rows.
    along = _FRAMES if cfg.batch_norm_target_layer or cfg.instance_norm_target_layer else _ROWS
    of_layer = (
        (cfg.batch_norm_target_layer, (_ROWS, _FRAMES)),
        (cfg.instance_norm_target_layer, (_FRAMES,)),
        (cfg.group_norm_target_layer, (along, _CHANNELS)),
        (cfg.layer_norm_target_layer, (_CHANNELS,)),
    )
    first, *others = (normalize(x.float(), *of_layer) for x in layers)
    mean = sum(others, first) / len(layers)
    of_mean = ((cfg.layer_norm_targets, (_CHANNELS,)), (cfg.instance_norm_targets, (along,)))
    return normalize(mean, *of_mean)


def _features(static: StaticModel, model: Any, batch: dict[str, Tensor]) -> Tensor:
    return widen(model, model.layer_norm(extract(static, model, batch)))


class Regression(Objective):
    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        self._cfg = model.cfg
        self._weight = dict(criterion.loss_weights or {"regression": 1.0}).get("regression")
        if not self._weight or model.average_top_k_layers < 1:
            raise UsageError(
                "data2vec needs average_top_k_layers above 0, and any loss_weights to have a "
                "weight for `regression`"
            )
        self._unlogged = {"watched", *_LOGGED} - set(criterion.log_keys).intersection(_LOGGED)
        self.statistics += ("_world_size", "watched", *_LOGGED)

    @torch.no_grad()
    def _teach(self, model: StaticModel, features: Tensor, batch: dict[str, Tensor]) -> Tensor:
        root, teacher = model.root, model.root.teacher
        if root.cfg.ema_transformer_only:
            layers = encode(teacher, features, batch)[1][-root.average_top_k_layers :]
        else:  # fairseq then averages all layers.
            layers = encode(teacher.encoder, _features(model, teacher, batch), batch)[1]
        return _target(root.cfg, layers, stock_places(batch, "extent", features)[..., None].float())

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        root, masked = model.root, batch["masked_frames"][..., None].float()
        features = _features(model, root, batch)
        target = self._teach(model, features, batch)
        x = root.final_proj(encode(root.encoder, mask(root, features, batch), batch)[0]).float()
        gaps, beta = x - target, root.loss_beta
        losses = gaps * gaps
        if beta:
            losses = torch.where(gaps.abs() < beta, losses * (0.5 / beta), gaps.abs() - 0.5 * beta)
        scale: Any = 1 / math.sqrt(x.size(-1)) if root.loss_scale is None else root.loss_scale
        per_batch: dict[str, Any] = {
            "_world_size": 1,
            "target_var": _spread(target, masked),
            "pred_var": _spread(x, masked),
            **{name: batch[name][0] for name in ("ema_decay", "watched")},
        }
        return {
            "loss": (losses * masked).sum() * (scale * self._weight),
            **dict.fromkeys(("sample_size", "ntokens"), masked.sum()),
            **{name: value * batch["batches"] for name, value in per_batch.items()},
        }

    def logging_outputs(self, sums: dict[str, float], batches: int) -> list[dict[str, Any]]:
        for name in ("target_var", "pred_var") if sums["watched"] else ():
            if (spread := sums[name] / batches) < (least := getattr(self._cfg, f"min_{name}")):
                raise UsageError(
                    f"the model has collapsed: {name} is {spread:.3g}, below min_{name} {least}. "
                    "Go back to an earlier checkpoint, with a lower --lr or a higher ema_decay."
                )
        kept = {name: value for name, value in sums.items() if name not in self._unlogged}
        return super().logging_outputs(kept, batches)
