"""mBART's language tags follow the dictionary in the order of `--langs`, so that order matters."""

from typing import Any

from fairseq_tpu.errors import UsageError


def stored_languages(checkpoint: dict[str, Any]) -> list[str] | None:
    """The checkpoint's tags: none if it was trained without, None if it does not say."""
    task = checkpoint["cfg"]["task"]
    if not (languages := getattr(task, "langs", None)):
        return None
    return languages.split(",") if getattr(task, "add_lang_token", True) else []


def check_languages(
    tags: list[str], stored: list[str], path: str, given: list[str] | None = None
) -> None:
    if not stored:
        raise UsageError(f"{path} has no language tags; pretrain with --add-lang-token")
    if tags != stored:
        raise UsageError(
            f"--langs is {','.join(given or tags)}, but {path} was trained with "
            f"{','.join(stored)}. Each tag's embedding depends on its place in the list; use "
            f"--langs {','.join(stored)}"
        )
