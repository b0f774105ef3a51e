"""`hubert`: cross-entropy over the cosines of each frame with each unit's vector."""

from typing import Any

import torch
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UsageError
from fairseq_tpu.families.speech import encoder
from fairseq_tpu.modules.static_model import StaticModel


def _score(model: StaticModel, x: Tensor, vectors: Tensor, units: Tensor) -> tuple[Tensor, Tensor]:
    """Each frame's loss, and whether its own unit wins."""
    root = model.root
    vectors = root.target_glu(vectors) if root.target_glu else vectors
    with torch.autocast("xla", enabled=False):
        logits = encoder.unit(x) @ encoder.unit(vectors).t() / root.logit_temp
    model.count_products(x.numel() * len(vectors))
    all_units = torch.arange(len(vectors), dtype=units.dtype, device=units.device)
    is_target = units[..., None] == all_units
    margins = logits - torch.where(is_target, logits, 0.0).sum(dim=-1, keepdim=True)
    best = margins.detach().amax(dim=-1)
    return (margins - best[..., None]).exp().sum(dim=-1).log() + best, best <= 0


class UnitPrediction(Objective):
    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        sides = {
            "m": ("masked", criterion.pred_masked_weight, model.skip_masked),
            "u": ("nomask", criterion.pred_nomask_weight, model.skip_nomask),
        }
        for name, weight, skipped in sides.values():
            if weight and skipped:
                raise UsageError(f"--skip-{name} needs --pred-{name}-weight 0")
        self._weights = {side: weight for side, (_, weight, skip) in sides.items() if not skip}
        """For the masked and the unmasked frames, unless they are skipped."""
        if max([0, *self._weights.values()]) <= 0:
            raise UsageError("--pred-masked-weight or --pred-nomask-weight must be above 0")
        penalties = [0] if criterion.loss_weights is None else criterion.loss_weights
        if len(penalties) != 1:
            raise UsageError("--loss-weights needs one weight, that of features_pen")
        self._penalty = penalties[0]
        self.statistics += tuple(
            f"{name}_{side}_{kind}"
            for name in ("loss", "correct", "count")
            for side in self._weights
            for kind in range(len(model.num_classes))
        )
        self.statistics += ("loss_features_pen",) if self._penalty else ()

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        root = model.root
        features = encoder.extract(model, root, batch)
        x = root.final_proj(encoder.contextualize(root, root.layer_norm(features), batch))
        real, masked = encoder.real_frames(batch, x.size(1)), batch["masked_frames"]
        counted = {"m": real & masked, "u": real & ~masked}
        tables = root.label_embs_concat.split(root.num_classes)
        parts = x.chunk(len(tables), dim=-1) if root.untie_final_proj else [x] * len(tables)
        scores, terms = {}, []
        for kind, (part, vectors) in enumerate(zip(parts, tables, strict=True)):
            losses, correct = _score(model, part, vectors, batch["units"][..., kind])
            for side, weight in self._weights.items():
                scores[f"loss_{side}_{kind}"] = loss = (losses * counted[side]).sum()
                scores[f"correct_{side}_{kind}"] = (correct & counted[side]).sum()
                scores[f"count_{side}_{kind}"] = counted[side].sum()
                terms += [weight * loss] if weight > 0 else []
        sizes = [counted[side].sum() for side, weight in self._weights.items() if weight > 0]
        size = torch.stack(sizes).sum().float()
        if self._penalty:
            penalty = self._penalty * encoder.feature_penalty(features, batch) * size
            scores["loss_features_pen"] = penalty
            terms.append(penalty)
        return {**scores, "loss": torch.stack(terms).sum(), "sample_size": size, "ntokens": size}
