"""Text for `fairseq-eval-lm`. A window is cut by its position, so batches may come in any order."""

from typing import Any

import numpy as np
import torch
from fairseq.data import FairseqDataset

from fairseq_tpu.data.sources.source import Sample


class Windows(FairseqDataset):
    def __init__(self, text: Any, kept: np.ndarray, context: int, new_tokens: int) -> None:
        """Each of the `kept` samples follows up to `context` tokens that are not scored."""
        self._text, self._kept = text, kept
        sizes = text.sizes[kept].astype(np.int64) + text.add_bos_token
        self._context = np.minimum(
            sizes.cumsum() - sizes, (new_tokens + context - sizes).clip(0, context)
        )
        self.sizes = sizes + self._context

    def __len__(self) -> int:
        return len(self._kept)

    def __getitem__(self, index: int) -> dict[str, Any]:
        item, context = self._text[self._kept[index]], int(self._context[index])
        source = item["source"]
        while len(source) < len(item["target"]) + context:
            index -= 1
            source = torch.cat([self._text[self._kept[index]]["source"], source])
        unscored = source.new_full((context,), self._text.vocab.pad())
        target = torch.cat([unscored, item["target"]])
        return {"id": item["id"], "source": source[-len(target) :], "target": target}

    def collater(self, samples: list[dict[str, Any]]) -> Sample:
        sample = self._text.collater(samples)
        return {**sample, "ntokens": int((sample["target"] != self._text.vocab.pad()).sum())}

    def size(self, index: int) -> int:
        return int(self.sizes[index])

    num_tokens = size
