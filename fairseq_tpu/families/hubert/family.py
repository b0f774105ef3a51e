"""HuBERT's task, objectives and modules."""

from fairseq.models.hubert import HubertCtc, HubertModel
from fairseq.tasks.hubert_pretraining import HubertPretrainingTask

from fairseq_tpu.families.hubert import objective, sources, task
from fairseq_tpu.families.speech import ctc, encoder
from fairseq_tpu.family import Family

FAMILY = Family(
    "hubert",
    tasks={"hubert_pretraining": task.TpuHubertPretrainingTask},
    sources={HubertPretrainingTask: sources.hubert_source},
    objectives={("hubert", HubertModel): objective.UnitPrediction, ("ctc", HubertCtc): ctc.Ctc},
    passes=encoder.passes_for(sources.Hubert),
    modules=encoder.MODULES,
)
