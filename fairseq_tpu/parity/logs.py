"""Read RAWLOSS lines and fairseq's own figures out of a log, whatever surrounds them."""

import json
import math
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from fairseq_tpu.files.text_files import find, open_text

_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
_DATE = re.compile(r"[0-9]{4}-[0-9]{2}-[0-9]{2} ")
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*(?:e[-+]?[0-9]+)?|nan|inf)"
_RAWLOSS = re.compile(
    rf"RAWLOSS\s+@\s+([0-9]+)\s+tensor\(({_NUMBER})(?:,[^)]*)?\)(?:\s+sample_size=([0-9]+))?(?:\s+rank=([0-9]+))?"
)
_VALIDATION = re.compile(
    rf"valid on '([^']+)' subset \| loss ({_NUMBER}) \|.*\| num_updates ({_NUMBER})"
)
_PROGRESS = re.compile(r"epoch [0-9]+:.*?\b(loss=.*)")
_FIGURE = re.compile(rf"(?:^|, )(\w+)=({_NUMBER})(?=,|\]|\s*$)")
_FIGURES = ("loss", "gnorm", "wpb", "bsz")
_FINISHED = re.compile(r"done training in ")
_FAILED = re.compile(r"Traceback \(most recent call last\)|^(?:\S+: )?error: |Crashed! ")
_COARSE_CHIPS = re.compile(r"running on [0-9]+ TPU devices, on [0-9]+ hosts \(v[2-5]")
"""Before v6e, an fp32 `log` may be off by 4,030 units in its last place, and a `tanh` by 1,365."""
_OVERFLOW = re.compile(r"gradient overflow detected|AMP: skipping this batch")


@dataclass
class Update:
    losses: list[float] = field(default_factory=list)
    """One for the whole update, or one for each replica."""
    sample_sizes: list[int] = field(default_factory=list)
    ranks: list[int] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)
    """Only from a line of fairseq's: rounded means over the updates since the line before."""


@dataclass
class Log:
    updates: dict[int, Update] = field(default_factory=dict)
    logged: dict[int, Update] = field(default_factory=dict)
    """From fairseq's own lines, which need no plugin."""
    validation: dict[tuple[str, int], float] = field(default_factory=dict)
    """By subset and update."""
    notes: set[str] = field(default_factory=set)
    """Settings that the logged config shows, and that keep devices from agreeing."""
    ending: Literal["finished", "failed"] | None = None
    """What the log says after its last update."""
    cut: bool = False
    """Whether it breaks off within a line or an update."""
    overflow_after: int | None = None
    """The last update that was logged before fp16 first dropped a batch."""

    @property
    def is_rounded(self) -> bool:
        return any(update.figures for update in self.updates.values())

    def up_to(self, last: int) -> "Log":
        """What became of the run after update `last` no longer counts."""
        return replace(
            self,
            updates={n: update for n, update in self.updates.items() if n <= last},
            validation={key: loss for key, loss in self.validation.items() if key[1] <= last},
            ending="finished" if max(self.updates, default=0) >= last else self.ending,
        )


def _json_record(line: str) -> dict[str, Any]:
    if (start := line.find('{"epoch"')) < 0:
        return {}
    try:
        return json.JSONDecoder().raw_decode(line[start:])[0]
    except json.JSONDecodeError:
        return {}


def _read_validation(line: str, log: Log) -> None:
    if found := _VALIDATION.search(line):
        log.validation[found[1], int(float(found[3]))] = float(found[2])
    record = _json_record(line)
    for key, updates in record.items():
        subset = key.removesuffix("_num_updates")
        if subset not in (key, "train") and f"{subset}_loss" in record:
            log.validation[subset, int(float(updates))] = float(record[f"{subset}_loss"])


def _read_progress(line: str, log: Log) -> None:
    found = _PROGRESS.search(line)
    record = dict(_FIGURE.findall(found[1])) if found else _json_record(line)
    figures = {
        name: float(record[name])
        for name in (*_FIGURES, "num_updates")
        if re.fullmatch(_NUMBER, str(record.get(name)))
    }
    if "loss" in figures and math.isfinite(number := figures.pop("num_updates", math.nan)):
        log.logged[int(number)], log.ending = Update([figures["loss"]], figures=figures), None


def _read_config(line: str, log: Log) -> None:
    switched_on = "'model'" in line and "'parity': True" not in line
    if switched_on and re.search(r"(?:dropout|layerdrop)(?:': |=)0\.0*[1-9]", line):
        log.notes.add("dropout")
    if _COARSE_CHIPS.search(line):
        log.notes.add("coarse chips")
    if "'fp16': True" in line:
        log.notes.add("fp16")


def _read_events(line: str, log: Log, previous: int | None) -> None:
    if _FINISHED.search(line):
        log.ending = "finished"
    elif _FAILED.search(line):
        log.ending = log.ending or "failed"
    elif _OVERFLOW.search(line) and log.overflow_after is None:
        log.overflow_after = previous or max(log.logged, default=0)


def parse(lines: Iterable[str]) -> Log:
    log, previous = Log(), None
    for line in lines:
        ended, line = line.endswith(("\n", "\r")), _ESCAPE.sub("", line)
        _read_config(line, log)
        _read_events(line, log, previous)
        log.cut = not ended
        if ended:
            _read_validation(line, log)
            _read_progress(line, log)
        # The date of a log line that is glued to ours would lengthen our last number.
        for found in _RAWLOSS.finditer(_DATE.sub(" ", line)):
            number, size, rank = (int(x) if x else None for x in (found[1], found[3], found[4]))
            assert number is not None
            earlier = log.updates[previous] if previous is not None else Update()
            # Our lines end in a number, which may have lost digits with the end of the file.
            if not ended and (size is not None or earlier.sample_sizes):
                cut = len(str(size or "")) < len(str(min(earlier.sample_sizes, default=0)))
                if cut or (earlier.ranks and rank is None):
                    continue
            # An update that comes again, after a resume, replaces the first.
            again = (
                rank in log.updates.get(number, earlier).ranks
                if rank is not None
                else size is not None
            )
            if number not in log.updates or again:
                log.updates[number] = Update()
            update, previous = log.updates[number], number
            log.ending = None
            update.losses.append(float(found[2]))
            update.sample_sizes += [] if size is None else [size]
            update.ranks += [] if rank is None else [rank]
    _even_out(log, previous)
    return log


def _even_out(log: Log, last: int | None) -> None:
    """Drop a last update that lacks replicas, and the lines that a resume repeated."""
    if last is None:
        return
    usual = max(statistics.multimode(len(update.losses) for update in log.updates.values()))
    if len(log.updates[last].losses) < usual:
        del log.updates[last]
        log.cut = True
    for update in log.updates.values():
        if not update.ranks:
            del update.losses[:-usual]


def read(path: Path) -> Log:
    # A progress bar redraws itself with carriage returns, which end a line here.
    with open_text(find(path), lone_returns=True) as file:
        return parse(file)


def on_common_ground(a: Log, b: Log) -> tuple[Log, Log]:
    """Both with their RAWLOSS lines, or else both with fairseq's figures."""
    if a.updates and b.updates:
        return a, b
    return replace(a, updates=a.logged), replace(b, updates=b.logged)
