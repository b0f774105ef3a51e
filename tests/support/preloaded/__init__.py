"""Importing torch and fairseq takes longer than most runs, so runs are forked from a server.

Each module here is what one server has done before it forks.
"""

import multiprocessing
from multiprocessing import forkserver
from unittest import mock

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([f"{__name__}.stock"])

_WITH_TRACER = forkserver.ForkServer()
_WITH_TRACER.set_forkserver_preload([f"{__name__}.tracer"])


def start_with_tracer(process):
    """multiprocessing knows only one server, so the second stands in for a moment."""
    connect = _WITH_TRACER.connect_to_new_process
    with mock.patch.object(forkserver, "connect_to_new_process", connect):
        process.start()
