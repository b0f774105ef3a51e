"""Prints each batch's update and examples, and trains on none."""

import argparse

from fairseq.tasks import FairseqTask

# Stock's denoising tasks and BART declare the same flag.
argparse._ActionsContainer._handle_conflict_error = (
    argparse._ActionsContainer._handle_conflict_resolve
)


def train_step(self, sample, model, criterion, optimizer, update_num, ignore_grad=False):
    ids = sample["id"].tolist()
    # A language's blocks have their own numbers, and a text's end shows its language.
    ends = sample["target"].amax(dim=1).tolist() if "target" in sample else ids
    print("BATCH", update_num, sorted(zip(ids, ends, strict=True)), flush=True)
    return 0, 1, {"loss": 0, "sample_size": 1, "ntokens": 1, "nsentences": len(ids)}


FairseqTask.train_step = train_step
