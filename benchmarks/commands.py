"""Run fairseq's documented training commands with --tpu, and print what became of each.

docs/reference/commands.md has the results. Each gets the plugin's two flags, a limit on updates and
a place to save. The exit status is 1 if one neither trains nor is refused in words.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from string import Template

import fairseq
from documented import made_up_data
from runs import HERE, command

UPDATES = 3
TINY = "--{0}-layers 1 --{0}-embed-dim 16 --{0}-ffn-embed-dim 32 --{0}-attention-heads 2"


def read_commands() -> dict[str, str]:
    lines = (HERE / "documented/commands.tsv").read_text().splitlines()
    return dict(line.split("\t") for line in lines if not line.startswith("#"))


def with_pretraining(names: list[str], commands: dict[str, str]) -> list[str]:
    """Also those whose checkpoints they start from, all in the file's order."""
    needed = {*names, *(n for name in names for n in re.findall(r"saved/(\w+)/", commands[name]))}
    return [name for name in commands if name in needed]


def words_of(name: str, line: str, folder: Path, devices: int | None) -> list[str]:
    sizes = {side.upper(): TINY.format(side) for side in ("encoder", "decoder")}
    paths = {"PWD": folder, "EXAMPLES": Path(fairseq.__file__).with_name("examples")}
    program, *words = (
        Template(word).substitute(paths)
        for word in shlex.split(Template(line).safe_substitute(sizes))
    )
    added = {
        "common.user_dir": "fairseq_tpu",
        "optimization.max_update": UPDATES,
        "checkpoint.save_dir": folder / "saved" / name,
        "distributed_training.distributed_world_size": devices,
    }
    if program == "fairseq-train":
        flags = (f"--{key.partition('.')[2].replace('_', '-')}" for key in added)
        pairs = (pair for pair in zip(flags, added.values(), strict=True) if pair[1])
        return [command(program), *words, "--tpu", *(str(word) for pair in pairs for word in pair)]
    if "common.user_dir=" in line:  # Hydra takes one, and `common.tpu` loads the plugin as well.
        del added["common.user_dir"]
    keys = (f"{key}={value}" for key, value in added.items() if value)
    return [command(program), *words, "common.tpu=true", *keys]


def outcome(status: int, output: str) -> tuple[str, str]:
    graphs = re.search(r"summary: (\d+) graphs \((\d+) after the start\)", output)
    finished = re.search(rf"num_updates: {UPDATES} >= max_update", output)
    if status == 0 and graphs and finished and "gradient was not finite" not in output:
        return "trains", f"{graphs[1]} graphs, {graphs[2]} of them after the start"
    refusal = re.search(r"^error: (.*)", output, re.M | re.S)
    if status and refusal and "Traceback" not in output:
        return "refused", " ".join(refusal[1].split())
    return "FAILS", output.strip().rpartition("\n")[2]


def run_all(names: list[str], commands: dict[str, str], folder: Path, devices: int | None) -> int:
    if not (folder / "data").exists():
        made_up_data.write_text(folder / "data")
        made_up_data.write_speech(folder / "data")
    print("| Command | Result | Detail |\n|---|---|---|")
    results = []
    for name in names:
        shutil.rmtree(folder / "saved" / name, ignore_errors=True)
        words, log = words_of(name, commands[name], folder, devices), folder / f"{name}.log"
        with log.open("w") as output:
            status = subprocess.run(words, cwd=folder, stdout=output, stderr=output).returncode
        result, detail = outcome(status, log.read_text())
        detail = detail.replace(os.path.join(Path(fairseq.__file__).parent, ""), "")
        print(f"| `{name}` | {result} | {detail.replace('|', '&#124;')} |", flush=True)
        results.append(result)
    print(f"\n{results.count('trains')} of {len(results)} train.")
    return int("FAILS" in results)


def main() -> int:
    commands = read_commands()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help="only these (default: all)")
    parser.add_argument("--devices", type=int, help="in place of each command's own world size")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the data, logs and models")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in commands]:
        parser.error(f"there is no command {unknown[0]}; choose from {', '.join(commands)}")
    names = with_pretraining(args.names or list(commands), commands)
    with tempfile.TemporaryDirectory() as scratch:
        return run_all(names, commands, Path(args.keep or scratch).resolve(), args.devices)


if __name__ == "__main__":
    sys.exit(main())
