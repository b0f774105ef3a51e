"""A classification head's labels, in both directions."""

import shutil
from typing import Any

from fairseq_tpu.errors import UsageError
from fairseq_tpu.hub.bridge import Incoming, Outgoing
from fairseq_tpu.hub.vocabulary_in import write_dictionary

HEAD = "sentence_classification_head"
CLASSIFYING = {
    "task": "sentence_prediction",
    "criterion": "sentence_prediction",
    "init_token": 0,
    "separator_token": 2,
}


def head_of(model: Any) -> str | None:
    return next(iter(getattr(model, "classification_heads", ())), None)


def import_labels(job: Incoming) -> dict[str, Any]:
    """Lays the dictionaries out for `--task sentence_prediction`, and returns its options."""
    config = job.config
    if config.problem_type == "multi_label_classification":
        raise UsageError(
            "problem_type = 'multi_label_classification' has no counterpart in fairseq"
        )
    (job.folder / "input0").mkdir()
    shutil.copyfile(job.folder / "dict.txt", job.folder / "input0" / "dict.txt")
    regression = config.problem_type == "regression" or config.num_labels == 1
    if not regression:
        labels = [str(config.id2label[place]) for place in range(config.num_labels)]
        write_dictionary(labels, job.folder / "label" / "dict.txt")
    return {**CLASSIFYING, "num_classes": config.num_labels, "regression_target": regression}


def export_labels(job: Outgoing) -> dict[str, Any]:
    classes = job.model.classification_heads[head_of(job.model)].out_proj.out_features
    if getattr(job.cfg.task, "regression_target", False) or classes == 1:
        return {"num_labels": classes, "problem_type": "regression"}
    names = job.task.label_dictionary
    given = [x for x in names.symbols[names.nspecial :] if x != "<mask>" and "madeupword" not in x]
    labels = [*given, *(f"LABEL_{place}" for place in range(len(given), classes))][:classes]
    places = {label: place for place, label in enumerate(labels)}
    return {"id2label": dict(enumerate(labels)), "label2id": places}


def with_usual_head(weights: dict[str, Any], model: Any) -> dict[str, Any]:
    """The tables know a model's first head by fairseq's default name."""
    named, usual = (f"classification_heads.{name}." for name in (head_of(model), HEAD))
    return {name.replace(named, usual): value for name, value in weights.items()}
