"""`masked_lm`."""

from torch import Tensor

from fairseq_tpu.criterions.cross_entropy import net_input
from fairseq_tpu.criterions.objective import Objective
from fairseq_tpu.criterions.token_loss import token_loss
from fairseq_tpu.families.masked_lm.heads import gather_places
from fairseq_tpu.modules.static_model import StaticModel
from fairseq_tpu.modules.transformer import Projection


class MaskedLm(Objective):
    masked_lm = stock_is_static = True

    def __call__(self, model: StaticModel, batch: dict[str, Tensor]) -> dict[str, Tensor]:
        scores = model.root(**net_input(batch), masked_tokens=None)[0]
        target = batch.get("masked_targets", batch["target"])
        if not isinstance(scores, Projection):  # A head that we do not know has scored every place.
            scores = gather_places(scores, batch)
        counted = target != self.criterion.padding_idx
        loss = token_loss(scores, target, counted, 0.0, model).loss
        return {"loss": loss, "sample_size": counted.sum()}
