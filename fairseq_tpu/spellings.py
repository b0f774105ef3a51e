"""Other spellings of fairseq's flags and names, rewritten before the parser sees them."""

from collections.abc import Sequence

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.tasks import TASK_REGISTRY


def stock_name(name: str) -> str:
    """`tpu_translation` is `translation`, which is what a checkpoint has to say."""
    known = {**TASK_REGISTRY, **CRITERION_REGISTRY}
    plain = name.removeprefix("tpu_")
    return plain if name not in known and plain in known else name


def respell(words: Sequence[str]) -> list[str]:
    respelt: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        respelt += [flag, value] if equals and flag in ("--task", "--criterion") else [word]
    for place, word in enumerate(respelt[:-1]):
        if word in ("--task", "--criterion"):
            respelt[place + 1] = stock_name(respelt[place + 1])
    return respelt
