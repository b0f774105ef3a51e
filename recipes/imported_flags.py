"""Print an imported model's fine-tuning flags, one on each line: `imported_flags.py DATA FLAGS`.

It prints nothing for a checkpoint that `fairseq-tpu import` has not described.
"""

import argparse
import json
import os
from pathlib import Path

from fairseq_tpu.files.prepared_folder import DESCRIPTION


def flags_of(args: argparse.Namespace) -> list[str]:
    folder = Path(args.finetune_from_model or args.restore_file or "").parent
    if not (folder / DESCRIPTION).exists():
        return []
    flags = json.loads((folder / DESCRIPTION).read_bytes()).get("fine_tuning_flags", [])
    if flags and (folder / "langs.txt").exists() and not args.lang_dict:
        flags += ["--langs", ",".join((folder / "langs.txt").read_text("utf-8").split())]
    if "translation_multi_simple_epoch" in flags:
        texts = Path(args.data.split(os.pathsep)[0]).glob(f"{args.train_subset}.*-*.*")
        if pairs := sorted({path.name.split(".")[1] for path in texts}):
            flags += ["--lang-pairs", ",".join(pairs)]
    return flags


if __name__ == "__main__":
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("data")
    parser.add_argument("--train-subset", default="train")
    for flag in ("--finetune-from-model", "--restore-file", "--lang-dict"):
        parser.add_argument(flag)
    print("\n".join(flags_of(parser.parse_known_args()[0])))
