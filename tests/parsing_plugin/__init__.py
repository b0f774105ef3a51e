"""Lets stock fairseq run denoising: the task and the model both declare --max-source-positions."""

import argparse

argparse._ActionsContainer._handle_conflict_error = (
    argparse._ActionsContainer._handle_conflict_resolve
)
