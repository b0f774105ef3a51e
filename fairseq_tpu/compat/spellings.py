"""Other spellings of fairseq's flags and names, rewritten before the parser sees them."""

import argparse
import itertools
from collections.abc import Container, Sequence

from fairseq.criterions import CRITERION_REGISTRY
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.optim.lr_scheduler import LR_SCHEDULER_REGISTRY
from fairseq.tasks import TASK_REGISTRY

from fairseq_tpu.config import notices

_NAMING = ("--task", "--criterion", "--lr-scheduler", "--optimizer")

_OF_THE_TPU_FORK = {
    "--num-cores": "leave it out for all devices, or give --tpu --distributed-world-size",
    "--log-steps": "use --log-interval",
}


def stock_name(name: str) -> str:
    """`tpu_translation` is `translation`, which is what a checkpoint has to say."""
    if name == "masked_lm_loss":
        notices.give("--criterion masked_lm_loss is an old spelling; using masked_lm")
        return "masked_lm"
    known = {**TASK_REGISTRY, **CRITERION_REGISTRY}
    plain = name.removeprefix("tpu_")
    return plain if name not in known and plain in known else name


def task_for(task: str, criterion: str) -> str:
    """In 2020, `audio_pretraining` did fine-tuning too."""
    if (task, criterion) == ("audio_pretraining", "ctc"):
        notices.give(
            "CTC under --task audio_pretraining is an old spelling; using audio_finetuning"
        )
        return "audio_finetuning"
    return task


def on_devices(optimizer: str) -> str:
    if optimizer != "cpu_adam":
        return optimizer
    notices.give("--optimizer cpu_adam becomes adam, which runs on the devices")
    return "adam"


def _last_value(words: list[str], flag: str, default: str) -> str:
    return dict(itertools.pairwise(words)).get(flag, default)


def _scheduler_has_min_lr(name: str) -> bool:
    parser, scheduler = argparse.ArgumentParser(), LR_SCHEDULER_REGISTRY.get(name)
    if hasattr(scheduler, "add_args"):
        scheduler.add_args(parser)
    elif (config := getattr(scheduler, "__dataclass", None)) is not None:
        gen_parser_from_dataclass(parser, config())
    return "--min-lr" in parser._option_string_actions


def hints(words: Sequence[str], known: Container[str]) -> list[str]:
    """What to write in place of flags that the parser does not know."""
    found = []
    for flag in (word.partition("=")[0] for word in words):
        dashed = flag.replace("_", "-")
        if dashed in _OF_THE_TPU_FORK:
            found.append(f"{flag} is from the old TPU fork: {_OF_THE_TPU_FORK[dashed]}")
        elif dashed != flag and dashed in known:
            found.append(f"{flag} is spelt {dashed}")
    return found


def respell(words: Sequence[str]) -> list[str]:
    respelt: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        respelt += [flag, value] if equals and flag in _NAMING else [word]
    for place, word in enumerate(respelt):
        flag, equals, value = word.partition("=")
        if place and respelt[place - 1] in ("--task", "--criterion"):
            respelt[place] = stock_name(word)
        elif place and respelt[place - 1] == "--optimizer" and "--tpu" in respelt:
            respelt[place] = on_devices(word)
        elif flag == "--min-lr" and not _scheduler_has_min_lr(
            _last_value(respelt, "--lr-scheduler", "fixed")
        ):
            notices.give("--min-lr is an old spelling; taking it as --stop-min-lr")
            respelt[place] = f"--stop-min-lr{equals}{value}"
    criterion = _last_value(respelt, "--criterion", "")
    for place in range(1, len(respelt)):
        if respelt[place - 1] == "--task":
            respelt[place] = task_for(respelt[place], criterion)
    if "--masked-lm-only" in respelt and _last_value(respelt, "--criterion", "") == "masked_lm":
        notices.give("--masked-lm-only is an old flag, and what --criterion masked_lm does anyway")
        respelt = [word for word in respelt if word != "--masked-lm-only"]
    return respelt
