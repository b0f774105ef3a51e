"""From tables of texts and labels to the folder that `--task sentence_prediction` reads."""

import tempfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.files.prepared_folder import new_folder
from fairseq_tpu.files.text_files import find
from fairseq_tpu.preparing.columns import Columns, Places, choose, follow
from fairseq_tpu.preparing.encoder import Encoder, TextJob
from fairseq_tpu.preparing.examples import Examples, read_examples
from fairseq_tpu.preparing.inputs import open_inputs
from fairseq_tpu.preparing.labels import write_classes, write_scores
from fairseq_tpu.preparing.table import open_table


def _check_header(train: Examples, places: Places, columns: Columns) -> None:
    """Columns given by number would otherwise cost a file without a header its first example."""
    names = train.table.names
    if columns.labels and columns.labels[0].isdecimal() and not "".join(names).isdecimal():
        name = names[places.labels[0]]
        is_score = columns.regression and name.lstrip("-")[:1].isdecimal()
        if is_score or any(name == labels[0] for _, labels in train.labels if name):
            raise UsageError(f"{train.table.path} seems to start with an example; add --no-header")


def _hides_labels(test: Examples, train: Examples) -> bool:
    """Public test sets keep their labels to themselves, and have a mark in their place."""
    marks = {"".join(labels) for _, labels in test.labels}
    return marks in ({""}, {"-"}, {"-1"}, {"-1.0"}) and not any(
        "".join(labels) in marks for _, labels in train.labels
    )


def read_splits(paths: Mapping[str, Path], columns: Columns, scratch: Path) -> dict[str, Examples]:
    inputs = open_inputs([find(path) for path in paths.values()], scratch, lone_returns=True)
    files, known = dict(zip(paths, inputs, strict=True)), columns.known_names()
    train = open_table(files.pop("train"), columns.has_header, known)
    chosen = choose(train, columns)
    print(
        f"the text is in column {train.described(chosen.texts)}, and the label in "
        f"{train.described(chosen.labels)}"
    )
    splits = {"train": read_examples(train, chosen, scratch / "train")}
    _check_header(splits["train"], chosen, columns)
    for name, file in files.items():
        table = open_table(file, columns.has_header, known)
        places = follow(table, train, chosen, columns, name == "test")
        splits[name] = read_examples(table, places, scratch / name)
    if "test" in splits and _hides_labels(splits["test"], splits["train"]):
        splits["test"] = replace(splits["test"], labels=[])
    return splits


def prepare_classification(job: TextJob, columns: Columns) -> None:
    if len(columns.labels) > 1 and not columns.regression:
        raise UsageError("--label names several columns, which only --regression can have")
    with (
        new_folder(job.out, "classification") as (folder, _),
        tempfile.TemporaryDirectory(dir=folder.parent) as scratch,
    ):
        splits = read_splits(job.splits, columns, Path(scratch))
        (folder / "label").mkdir()
        if columns.regression:
            write_scores(splits, folder / "label")
            flags = f"--regression-target --num-classes {len(columns.labels) or 1}"
        else:
            classes = write_classes(splits, folder / "label", job.vocab_from, columns.classes)
            flags = f"--num-classes {classes}"
        encoder = Encoder(job, splits["train"].texts, folder)
        for name, split in splits.items():
            for place, text in enumerate(split.texts):
                encoder.binarize(text, folder / f"input{place}" / name, name == "train")
        for home in (folder, *folder.glob("input?")):
            encoder.save_dictionary(home / "dict.txt")
    print(f"wrote {job.out}, with a dictionary of {len(encoder.dictionary)} entries; use {flags}")
