"""The models that grade free text: a sentence embedder on this machine, and a language model as judge."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from deixis.data.synthesis.journal import Journal
from deixis.eval.cases import hash_json
from deixis.eval.options import Options
from deixis.model.progress import progress_bar

if TYPE_CHECKING:
    from deixis.model.field.embedder import TextEmbedder

JUDGE_OPTIONS = ("judge", "endpoint", "judge_temperature")


class Graders:
    def __init__(self, options: Options, folder: Path) -> None:
        """The judge's replies are kept in `folder`, so that none is paid for twice."""
        self._options, self._replies = options, folder / "verdicts.jsonl"
        self._vectors: dict[str, np.ndarray] = {}
        self.embedder: str | None = None  # its pinned name, once it has been used

    def embed(self, texts: Sequence[str]) -> np.ndarray:
        """[texts, width], unit vectors."""
        if new := [text for text in dict.fromkeys(texts) if text not in self._vectors]:
            self._vectors.update(zip(new, self._embedder(new).double().numpy(), strict=True))
        return np.array([self._vectors[text] for text in texts])

    def similarities(self, texts: Sequence[str], others: Sequence[str]) -> list[float]:
        """Each pair's cosine, cut to 0 to 1. An empty text is like nothing."""
        cosines = (self.embed(texts) * self.embed(others)).sum(-1).clip(0, 1).tolist() if texts else []
        return [cosine if one and other else 0.0 for cosine, one, other in zip(cosines, texts, others, strict=True)]

    def judge(self, role: str, prompts: Sequence[str]) -> list[str]:
        """The judge's reply to each prompt, with `role` as the system message."""
        from deixis.data.synthesis.writers import EndpointWriter

        name, endpoint, temperature = self._options.judge, self._options.endpoint, self._options.judge_temperature
        assert name and endpoint
        writer, journal = EndpointWriter(name, endpoint, temperature), Journal(self._replies, "key")

        def reply_to(prompt: str) -> str:
            if (key := hash_json([name, endpoint, temperature, role, prompt])) not in journal.entries:
                reply = writer([{"role": "system", "content": role}, {"role": "user", "content": prompt}])
                journal.add({"key": key, "judge": name, "prompt": prompt, "reply": reply})
            return journal.entries[key]["reply"]

        unique = list(dict.fromkeys(prompts))
        with ThreadPoolExecutor(writer.parallel) as pool:
            arriving = progress_bar(pool.map(reply_to, unique), "judge", total=len(unique))
            replies = dict(zip(unique, arriving, strict=True))
        return [replies[prompt] for prompt in prompts]

    @cached_property
    def _embedder(self) -> "TextEmbedder":
        from deixis.model import hub
        from deixis.model.field.embedder import TextEmbedder

        source = hub.pin(self._options.embedder)
        self.embedder = Path(source).name if hub.is_local(source) else source
        return TextEmbedder(source)
