"""`wav2vec`: the contrastive loss over each row's masked frames, and its two penalties."""

from typing import Any

import torch
from fairseq.models.wav2vec import Wav2Vec2Model
from torch import Tensor

from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.errors import UnsupportedError, UsageError, untouchable
from fairseq_tpu.families.speech import encoder
from fairseq_tpu.families.wav2vec2.quantizer import look_up, one_hot, quantize
from fairseq_tpu.families.wav2vec2.sources import Wav2vec2
from fairseq_tpu.modules.masks import below
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.patches import replaced

_QUANTIZER_KEYS = ("prob_perplexity", "code_perplexity", "temp", "num_vars")
_FAR = 1e9
_LOGITS = untouchable("it uses wav2vec 2.0's logits, which are never computed as such")


def _at(places: Tensor, values: Tensor) -> Tensor:
    """`values[row, places[row]]`, as one lookup of whole vectors."""
    rows, frames = values.shape[:2]
    offsets = torch.arange(rows, dtype=places.dtype, device=places.device)[:, None] * frames
    picked = values.flatten(end_dim=1).index_select(0, (places + offsets).flatten())
    return picked.unflatten(0, places.shape)


def _signature(vectors: Tensor) -> Tensor:
    """Two numbers that agree only for equal vectors, as those of digital silence are."""
    vectors = vectors.detach().float()
    ramp = torch.arange(vectors.size(-1), device=vectors.device).float().sin()
    return torch.stack([(vectors * vectors).sum(dim=-1), (vectors * ramp).sum(dim=-1)], dim=-1)


def _forward(
    model: StaticModel, batch: dict[str, Tensor], found: dict[str, Tensor]
) -> dict[str, Any]:
    """What stock's gives beside its logits. What follows from those goes into `found`."""
    root, places = model.root, batch["masked_places"]
    features = encoder.extract(model, root, batch)
    extras: dict[str, Any] = {"features_pen": encoder.feature_penalty(features, batch)}

    features = root.layer_norm(features)
    predictions = root.final_proj(_at(places, encoder.contextualize(root, features, batch)))
    counted = below(batch["masked_counts"], places.size(1))
    if root.negatives_from_everywhere:
        in_pool = encoder.stock_places(batch, "kept_extent", features)
    else:
        features, in_pool = _at(places, features), counted
    pool = root.dropout_features(features)
    if root.quantizer is None:
        identities = _signature(pool)
    else:
        pool, identities, statistics = quantize(root.quantizer, pool, in_pool, batch)
        extras |= statistics
    losses, correct = _contrast(root, encoder.unit(predictions), pool, identities, batch)
    found["loss"] = (losses * counted).sum()
    found["correct"] = (correct & counted).sum()
    found["size"] = counted.sum().float()
    return extras


def _contrast(
    root: Any, predictions: Tensor, pool: Tensor, identities: Tensor, batch: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """Each masked frame's loss, and whether its own target wins."""

    def target(vectors: Tensor) -> Tensor:
        projected = root.project_q(vectors)
        return encoder.unit(root.target_glu(projected) if root.target_glu else projected)

    pool = target(pool)
    targets, own_identities = pool, identities
    if root.negatives_from_everywhere:
        targets, own_identities = (_at(batch["masked_places"], x) for x in (pool, identities))
    positive = (predictions * targets).sum(dim=-1, keepdim=True)

    def joined(x: Tensor) -> Tensor:
        """With negatives from other clips, the whole batch is one row."""
        return x.reshape(len(batch["negatives"]), -1, x.size(-1))

    with torch.autocast("xla", enabled=False):
        cosines = joined(predictions) @ joined(pool).transpose(1, 2)
    same = (joined(own_identities)[:, :, None] == joined(identities)[:, None]).all(dim=-1)
    by_frame = (*predictions.shape[:2], -1)
    cosines, same = cosines.reshape(by_frame), same.reshape(by_frame)
    drawn = batch["negatives"].float().reshape(by_frame)
    if "codebook_negatives" in batch:
        codes = batch["codebook_negatives"]
        words = target(look_up(root.quantizer, one_hot(codes, root.quantizer.num_vars)))
        more = (predictions[:, :, None] * words).sum(dim=-1)
        cosines = torch.cat([cosines, more], dim=-1)
        same = torch.cat([same, (codes == own_identities[:, :, None]).all(dim=-1)], dim=-1)
        drawn = torch.cat([drawn, torch.ones_like(more)], dim=-1)

    # A negative that equals the target is left out, as fairseq's -inf leaves it out.
    margins = torch.where((drawn > 0) & ~same, (cosines - positive) / root.logit_temp, -_FAR)
    best = margins.detach().amax(dim=-1)
    shift = best.clamp(min=0)
    total = (drawn * (margins - shift[..., None]).exp()).sum(dim=-1) + (-shift).exp()
    all_tied = ((margins == 0) | (drawn == 0)).all(dim=-1)
    return total.log() + shift, (best <= 0) & ~all_tied


class Wav2vec(Objective):
    calls = Wav2vec2.calls

    def __init__(self, criterion: Any, model: Any) -> None:
        super().__init__(criterion, model)
        if not criterion.infonce:
            raise UnsupportedError("wav2vec 2.0 trains with --infonce; add the flag")
        if {"logits", "target"} & set(criterion.log_keys):
            raise UnsupportedError(
                "--tpu cannot log `logits` or `target`; drop them from --log-keys"
            )
        quantized = getattr(model, "quantizer", None) is not None
        penalties = ("diversity", "features_pen") if quantized else ("features_pen",)
        weights = list(criterion.loss_weights or [0])
        has_others = type(model).get_extra_losses is not Wav2Vec2Model.get_extra_losses
        if len(weights) not in (1, len(penalties)) and not has_others:
            raise UsageError(f"--loss-weights needs one weight for each of {', '.join(penalties)}")
        self._weights = weights * len(penalties) if len(weights) == 1 else weights
        known = ("features_pen", *(_QUANTIZER_KEYS if quantized else ()))
        self._averaged = [key for key in criterion.log_keys if key in known]
        terms = [f"loss_{n}" for n in range(sum(map(bool, self._weights)) + 1) if any(weights)]
        self.statistics += (*self._averaged, *terms, "correct", "count")

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        found: dict[str, Tensor] = {}
        stock = Wav2Vec2Model.forward

        def forward(root: Any, source: Tensor, *args: Any, **kwargs: Any) -> dict[str, Any]:
            encoder.refuse_other_arguments(stock, args, kwargs)
            if found:
                raise UnsupportedError("it runs wav2vec 2.0's forward more than once")
            return _forward(model, batch | {"source": source}, found) | {"x": _LOGITS}

        with replaced(Wav2Vec2Model, "forward", forward):
            output = model.root(source=batch["source"])
        if output["x"] is not _LOGITS:
            raise UnsupportedError("its forward replaces wav2vec 2.0's logits")
        size = found["size"]
        pairs = zip(self._weights, model.root.get_extra_losses(output), strict=False)
        terms = [found["loss"], *(weight * penalty * size for weight, penalty in pairs if weight)]
        return {
            "loss": torch.stack(terms).sum(),
            **{f"loss_{n}": term for n, term in enumerate(terms)},
            **{key: output[key] * batch["batches"] for key in self._averaged},
            **dict.fromkeys(("sample_size", "ntokens", "count"), size),
            "correct": found["correct"],
        }
