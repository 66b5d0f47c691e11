"""Captions and queries as unit vectors, by a sentence-transformers model, or from the states of BERT or an LLM."""

from collections.abc import Sequence

from torch import Tensor

from deixis.model import hub


class TextEmbedder:
    def __init__(self, source: str) -> None:
        from sentence_transformers import SentenceTransformer

        self.source = source
        name, revision = hub.split_revision(source)
        with hub.fetching(source):
            self._model = SentenceTransformer(name, revision=revision, trust_remote_code=False)
        if (tokenizer := self._model.tokenizer).pad_token is None:  # as with most LLMs
            tokenizer.pad_token = tokenizer.eos_token

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """[texts, width] on the CPU."""
        vectors = self._model.encode(
            list(texts), convert_to_tensor=True, normalize_embeddings=True, show_progress_bar=False
        )
        return vectors.float().cpu().clone()
