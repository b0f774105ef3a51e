"""`fairseq-tpu doctor`: whether this machine is ready to train."""

import argparse
import json
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fairseq_tpu.compat.fairseq_release import RELEASE, other_fairseq
from fairseq_tpu.config.options import POD, add_flags, flag_name
from fairseq_tpu.errors import UsageError
from fairseq_tpu.machine.chips import count_tpu_chips
from fairseq_tpu.parity import logs, runs
from fairseq_tpu.parity.verdict import compare

_TESTED = {
    "torch": "2.9.",
    "torch_xla": "2.9.",
    "jax": "0.10.2",
    "jaxlib": "0.10.2",
    "hydra-core": "1.0.",
    "omegaconf": "2.0.",
    "numpy": "2.",
}
_LIBTPU = "0.0.42"
_HARMFUL = {
    "XRT_TPU_CONFIG": "belongs to the retired XRT runtime",
    "XLA_USE_BF16": "makes every fp32 tensor bf16, the optimizer's too; use --bf16",
    "XLA_DOWNCAST_BF16": "makes every fp32 tensor bf16, the optimizer's too; use --bf16",
    "XLA_USE_EAGER_DEBUG_MODE": "compiles each operation alone",
}
_SELF_TEST = (
    "--task dummy_lm --dict-size 96 --tokens-per-sample 16 --dataset-size 8192 --batch-size 2 "
    "--arch transformer_lm --decoder-layers 1 --decoder-embed-dim 32 --decoder-ffn-embed-dim 32 "
    "--decoder-attention-heads 2 --optimizer adam --adam-eps 1e-6 --lr 1e-2 "
    "--disable-validation --rawloss-per-replica --compile-cache off --log-interval 1"
)
_SELF_TEST_TOLERANCE = 1e-3


@dataclass
class Finding:
    subject: str
    found: str
    fix: str | None = None
    """None if all is well."""


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def check_versions(chips: int) -> Iterator[Finding]:
    yield Finding("python", platform.python_version())
    problem = other_fairseq()
    yield Finding("fairseq", "not the release" if problem else RELEASE, problem)
    for package, wanted in {**_TESTED, "libtpu": _LIBTPU}.items():
        found = _version(package)
        fits = (found or "").startswith(wanted) or (package == "libtpu" and not chips)
        pin = f"{wanted}*" if wanted.endswith(".") else wanted
        fix = f"install {package}=={pin}, or install fairseq_tpu again with its `tpu` extra"
        yield Finding(package, found or "not installed", None if fits else fix)


def _is_installed_libtpu(path: str) -> bool:
    spec = find_spec("libtpu")
    return spec is not None and Path(path).parent == Path(spec.origin or "").parent


def check_environment(environment: Mapping[str, str], chips: int) -> Iterator[Finding]:
    harmful = dict(_HARMFUL)
    # GKE and notebooks set this, and all of the other TPU_* settings with it.
    if chips and "TPU_ACCELERATOR_TYPE" not in environment:
        harmful["TPU_SKIP_MDS_QUERY"] = (
            "keeps libtpu from learning about this TPU, unless its other TPU_* settings are given"
        )
    if chips and environment.get("PJRT_DEVICE", "TPU") != "TPU":
        harmful["PJRT_DEVICE"] = "passes over the TPU's chips"
    # GKE lists a pod's hosts there. A notebook leaves one word, such as `local`.
    if "," not in environment.get("TPU_PROCESS_ADDRESSES", ""):
        harmful["TPU_PROCESS_ADDRESSES"] = (
            "is left by notebooks, and makes the runtime wait for other processes"
        )
    if not _is_installed_libtpu(environment.get("TPU_LIBRARY_PATH", "")):
        harmful["TPU_LIBRARY_PATH"] = f"loads another library in place of libtpu {_LIBTPU}"
    left = [name for name in harmful if environment.get(name, "0") not in ("", "0")]
    yield from (Finding(name, f"is set, and {harmful[name]}", f"unset {name}") for name in left)
    if not left:
        yield Finding("environment", "no harmful settings")


def self_test(chips: int, pod: list[str]) -> Iterator[Finding]:
    with tempfile.TemporaryDirectory() as scratch:
        words = runs.comparable(_SELF_TEST.split() + pod, Path(scratch), updates=5)
        words += [] if chips else ["--distributed-world-size", "8"]
        try:
            paths, facts = runs.run_both(words, Path(scratch))
        except UsageError as error:
            fix = "mend the problems above; if another process holds the TPU, end it"
            yield Finding("self-test", str(error), fix)
            return
        yield Finding("devices", facts["devices"])
        # Only a pod's first host prints RAWLOSS, so the others go by fairseq's own figures.
        reference, ours = logs.on_common_ground(*map(logs.read, paths))
    verdict = compare(reference, ours, _SELF_TEST_TOLERANCE)
    updates, largest = len(ours.updates), verdict.largest or 0
    found = f"{updates} updates on each device differ from the CPU's by at most {largest:.1e}"
    fix = f"{verdict.cause}; mend the problems above, or try another TPU VM"
    yield Finding("self-test", found, None if verdict.passed else fix)


def _run(args: argparse.Namespace) -> int:
    chips = count_tpu_chips()
    findings = [*check_versions(chips), *check_environment(os.environ, chips)]
    findings.append(Finding("TPU chips", str(chips) if chips else "none, so --tpu runs on XLA:CPU"))
    if not (args.no_self_test or other_fairseq()):
        pod = [f"{flag_name(name)}={x}" for name in POD if (x := vars(args)[name]) is not None]
        findings += self_test(chips, pod)
    problems = sum(finding.fix is not None for finding in findings)
    if args.json:
        print(json.dumps({"problems": problems, "findings": [*map(asdict, findings)]}, indent=1))
        return int(problems > 0)
    for finding in findings:
        print(f"{'PROBLEM' if finding.fix else 'ok':<8}{finding.subject:<13} {finding.found}")
        if finding.fix:
            print(f"{'':<22}fix: {finding.fix}")
    print(f"{problems} to mend" if problems else "ready to train")
    return int(problems > 0)


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check versions, settings and devices",
        description=(
            "Check versions and settings, and train a tiny model on every device against the CPU."
        ),
        epilog="Exit status: 0 if all is well, 1 if there is a problem.",
    )
    parser.add_argument("--no-self-test", action="store_true", help="leave the devices alone")
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_flags(parser, *POD)
    parser.set_defaults(run=_run)
