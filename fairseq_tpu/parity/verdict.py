"""Compare two logs."""

import math
import statistics
from dataclasses import dataclass, field

from fairseq_tpu.parity.logs import Log, Update


@dataclass
class Verdict:
    tolerance: float
    differences: dict[int, float] = field(default_factory=dict)
    """By update, relative."""
    validation: list[tuple[str, int, float, float]] = field(default_factory=list)
    last_updates: tuple[int, ...] = ()
    passed: bool = False
    largest: float | None = None
    median: float | None = None
    first_divergence: int | None = None
    cause: str | None = None
    rounded: bool = False
    """Whether it rests on fairseq's own figures. Then only what exceeds their rounding counts."""


def relative(a: float, b: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)):
        return math.inf
    return abs(a - b) / max(abs(a), abs(b)) if a != b else 0.0


def _logged_step(*losses: float) -> float:
    """fairseq rounds losses and norms, to three decimals or more."""
    return max(next((10.0**-n for n in range(3, 7) if round(x, n) == x), 0.0) for x in losses)


def _beyond_rounding(a: float, b: float, step: float) -> float:
    """fairseq also prints no more than six digits."""
    if not (gap := relative(a, b)) or math.isinf(gap):
        return gap
    return max(0, gap - max(1.001 * step / max(abs(a), abs(b)), 1e-5))


def _both(a: Update, b: Update, *names: str) -> list[tuple[float, float]]:
    return [(a.figures[x], b.figures[x]) for x in names if x in a.figures and x in b.figures]


def _difference(a: Update, b: Update) -> float:
    if a.figures:
        return max(_beyond_rounding(*x, _logged_step(*x)) for x in _both(a, b, "loss", "gnorm"))
    if len(a.losses) != len(b.losses):
        return relative(sum(a.losses), sum(b.losses))
    if a.ranks and b.ranks:
        pairs = ([loss for _, loss in sorted(zip(x.ranks, x.losses, strict=True))] for x in (a, b))
        return max(map(relative, *pairs))
    return max(map(relative, sorted(a.losses), sorted(b.losses)))


def _other_batches(a: Update, b: Update) -> bool:
    if a.figures:
        return any(_beyond_rounding(*pair, 0.1) for pair in _both(a, b, "wpb", "bsz"))
    return bool(a.sample_sizes and b.sample_sizes) and sum(a.sample_sizes) != sum(b.sample_sizes)


def _size(update: Update) -> str:
    sizes = [
        f"{name} {update.figures[name]:g}" for name in ("wpb", "bsz") if name in update.figures
    ]
    return " with ".join(sizes) or str(sum(update.sample_sizes))


def _not_finite(logs: tuple[Log, Log]) -> str | None:
    for name, log in zip(("first", "second"), logs, strict=True):
        updates = [n for n, update in log.updates.items() if not math.isfinite(sum(update.losses))]
        updates += [n for (_, n), loss in log.validation.items() if not math.isfinite(loss)]
        if updates:
            return f"the {name} run's loss is not finite at update {min(updates)}"
    return None


def _broken_off(logs: tuple[Log, Log]) -> str | None:
    """A run that ended by itself may be the shorter one. Any other must get as far as the other."""
    furthest = max(max(log.updates) for log in logs)
    for name, log in zip(("first", "second"), logs, strict=True):
        last, interval = max(log.updates), math.gcd(*log.updates) or 1
        if log.ending == "failed":
            return f"the {name} run ends in an error after update {last}"
        if log.ending is None and last + interval * (1 + log.cut) <= furthest:
            return (
                f"the {name} log breaks off after update {last} of {furthest}. "
                f"To judge only that part, add --updates {last}."
            )
    return None


def _cause(a: Log, b: Log, verdict: Verdict, first: int) -> str:
    ours, theirs = a.updates[first], b.updates[first]
    notes = a.notes | b.notes
    for name, log in (("first", a), ("second", b)):
        dropped = log.overflow_after is not None and log.overflow_after < first
        # Equal sizes rule it out, unless every batch has that size.
        sizes = {sum(update.sample_sizes) for update in (*log.updates.values(), ours, theirs)}
        if dropped and (_other_batches(ours, theirs) or len(sizes) == 1 or 0 in sizes):
            return (
                f"the {name} run dropped a batch after an fp16 overflow, so its later updates have "
                "other batches. Run it in fp32, or with a lower --fp16-init-scale."
            )
    if _other_batches(ours, theirs):
        overflow = " With --fp16, an overflow also drops a batch." * ("fp16" in notes)
        return (
            f"different batches: the sample sizes are {_size(ours)} and {_size(theirs)}. "
            "Use the same data, seed, batch flags and --distributed-world-size. With --pack or "
            "--input-shapes, both runs need the plugin."
            f"{overflow}"
        )
    if "dropout" in notes:
        return (
            "dropout or layer drop is on, and devices draw differently; add --parity to both "
            "runs, or set the rates to 0"
        )
    if "fp16" in notes:
        return "a run uses --fp16; expect differences of about 1e-3"
    if first == 1:
        return "the first loss differs before any update: other weights, precision or forward pass"
    if verdict.differences[first] > 30 * verdict.tolerance and first != min(verdict.differences):
        return (
            "a sudden jump after the runs had agreed: look at the gradient, the optimizer or "
            "a resume"
        )
    return "no sign of other batches; rounding, which grows over the updates, looks like this"


def compare(a: Log, b: Log, tolerance: float) -> Verdict:
    verdict = Verdict(tolerance, rounded=a.is_rounded or b.is_rounded)
    intervals = [math.gcd(*log.updates) for log in (a, b)]
    if verdict.rounded and all(intervals) and len(set(intervals)) > 1:
        verdict.cause = (
            "the logs' figures are means over {} and over {} updates; give both runs one "
            "--log-interval".format(*intervals)
        )
        return verdict
    verdict.last_updates = tuple(max(log.updates, default=0) for log in (a, b))
    common = sorted(a.updates.keys() & b.updates.keys())
    verdict.differences = {n: _difference(a.updates[n], b.updates[n]) for n in common}
    shared = sorted(a.validation.keys() & b.validation.keys(), key=lambda key: key[::-1])
    verdict.validation = [(*key, a.validation[key], b.validation[key]) for key in shared]
    if common:
        verdict.largest = max(verdict.differences.values())
        verdict.median = statistics.median(verdict.differences.values())
    diverged = [
        n
        for n in common
        if verdict.differences[n] > tolerance or _other_batches(a.updates[n], b.updates[n])
    ]
    verdict.first_divergence = first = min(diverged, default=None)
    apart = [
        (subset, n)
        for subset, n, x, y in verdict.validation
        if abs(x - y) > tolerance * abs(x) + 1.001 * _logged_step(x, y)
    ]
    if not common:
        verdict.cause = (
            f"no update in common: the logs have figures of {len(a.updates)} and {len(b.updates)} "
            "updates. fairseq alone logs them at each --log-interval, in the simple or JSON format"
        )
    elif problem := _not_finite((a, b)):
        verdict.cause = problem
    elif first is not None:
        verdict.cause = _cause(a, b, verdict, first)
    elif problem := _broken_off((a, b)):
        verdict.cause = problem
    elif apart:
        subset, update = apart[0]
        verdict.cause = f"training agrees, but the loss on {subset!r} at update {update} does not"
    verdict.passed = verdict.cause is None
    return verdict
