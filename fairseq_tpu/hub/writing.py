"""The folder that an import or an export writes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fairseq_tpu.errors import UsageError
from fairseq_tpu.prepared_folder import new_folder


@contextmanager
def model_folder(out: Path, kind: str) -> Iterator[Path]:
    with new_folder(out, kind) as (folder, _):
        try:
            yield folder
        except (UsageError, OSError):
            raise
        except Exception as error:
            # safetensors and tokenizers have the system's error only in the text of their own.
            if found := re.search(r"\(os error (\d+)\)", str(error)):
                raise OSError(int(found[1]), os.strerror(int(found[1]))) from None
            raise
