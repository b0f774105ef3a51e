"""Put uv in FOLDER/bin with the standard library alone: some Pythons ship without pip."""

import hashlib
import io
import json
import platform
import shutil
import subprocess
import sys
import urllib.request
import zipfile
from importlib.util import find_spec
from pathlib import Path

VERSION = "0.13.15"


def download(target: Path) -> None:
    with urllib.request.urlopen(f"https://pypi.org/pypi/uv/{VERSION}/json") as response:
        files = json.load(response)["urls"]
    tag = f"manylinux_2_17_{platform.machine()}"
    wheel = next(file for file in files if tag in file["filename"])
    with urllib.request.urlopen(wheel["url"]) as response:
        content = response.read()
    if hashlib.sha256(content).hexdigest() != wheel["digests"]["sha256"]:
        sys.exit(f"{wheel['filename']} arrived damaged; run make again")
    target.write_bytes(zipfile.ZipFile(io.BytesIO(content)).read(f"uv-{VERSION}.data/scripts/uv"))
    target.chmod(0o755)


def main(folder: Path) -> None:
    target = folder / "bin" / "uv"
    installed = shutil.which("uv")
    if not installed and find_spec("pip"):
        # pip knows the user's mirror and proxy settings.
        install = ["-m", "pip", "install", "--quiet", "--upgrade", "--target", str(folder)]
        subprocess.run([sys.executable, *install, f"uv=={VERSION}"], check=True)
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    if installed:
        target.symlink_to(installed)
    else:
        download(target)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
