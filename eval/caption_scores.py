"""COCO's caption metrics from pycocoevalcap, as marks that add up over images so that they can be resampled."""

import re
import shutil
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np
from pycocoevalcap.bleu.bleu_scorer import cook_refs, cook_test
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.meteor.meteor import Meteor
from pycocoevalcap.rouge.rouge import Rouge
from pycocoevalcap.tokenizer.ptbtokenizer import PTBTokenizer

from deixis.data.records import clean
from deixis.eval.statistics import Marks, Metric, Totals, divide
from deixis.model.errors import DeixisError

_ORDERS = 4


class CaptionScorer:
    def __init__(self, tokenizer: str) -> None:
        """With `plain`, words are runs of letters and digits, and METEOR, the other part in Java, is left out."""
        self._standard = tokenizer == "ptb"
        if self._standard and not shutil.which("java"):
            raise DeixisError(
                "java is missing, and COCO's tokenizer and METEOR need it. Install a Java runtime, "
                "or pass --tokenizer plain for figures that are close to the standard ones but not comparable"
            )
        self.metrics = {
            "cider": Metric("CIDEr-D, from 0 to 10; papers multiply it by 100"),
            **{f"bleu_{n}": Metric(f"corpus BLEU-{n}", partial(_bleu, n), "ngrams") for n in range(1, _ORDERS + 1)},
            "meteor": Metric("corpus METEOR 1.5", lambda totals: self._meteor.scores(totals.sum("aligned")), "aligned"),
            "rouge_l": Metric("mean ROUGE-L"),
        }

    def mark(self, texts: Sequence[str], references: Sequence[Sequence[str]]) -> list[Marks]:
        """CIDEr weighs words by their rarity in all of `references`, so it is 0 for a single case."""
        words = self._tokenize([*texts, *(one for some in references for one in some)])
        said = {index: [words[text]] for index, text in enumerate(texts)}
        right = {index: [words[one] for one in some] for index, some in enumerate(references)}
        ciders, rouges = (scorer.compute_score(right, said)[1] for scorer in (Cider(), Rouge()))
        marks = []
        for index, (text,) in said.items():
            counts = cook_test(text, cook_refs(right[index]), "closest")
            ngrams = np.array([counts["testlen"], counts["reflen"], *counts["correct"], *counts["guess"]])
            marks.append({"cider": ciders[index], "rouge_l": rouges[index], "ngrams": ngrams})
            if self._standard:
                marks[-1]["aligned"] = self._meteor.align(text, right[index])
        return marks

    def _tokenize(self, texts: Sequence[str]) -> dict[str, str]:
        if not self._standard:
            return {text: " ".join(re.findall(r"\w+(?:-\w+)*", text.lower())) for text in texts}
        # The tokenizer goes line by line, so any kind of line break in a text would shift all that follow.
        lines = {text: [{"caption": clean(text)}] for text in texts if clean(text)}
        tokenized = PTBTokenizer().tokenize(lines)
        if len(tokenized) != len(lines):
            raise DeixisError("COCO's tokenizer failed; java's own message is above")
        return dict.fromkeys(texts, "") | {text: words for text, (words,) in tokenized.items()}

    @cached_property
    def _meteor(self) -> "_CorpusMeteor":
        return _CorpusMeteor()


class _CorpusMeteor(Meteor):
    """The library gives the score of one corpus. This gets the statistics behind it, and scores any sums of them."""

    def align(self, text: str, references: Sequence[str]) -> np.ndarray:
        counts = np.array(self._stat(text, [one.replace("|||", "") for one in references]).split(), float)
        lengths, chunks, matched = counts[:2], counts[-3], counts[-2:]
        if chunks == 1 and (lengths == matched).all():  # METEOR's own sum spares a perfect match its penalty
            counts[-3] = 0
        return counts

    def scores(self, sums: np.ndarray) -> np.ndarray:
        """[corpora], from [corpora, statistics]."""
        line = " ||| ".join(["EVAL", *(" ".join(map(str, counts)) for counts in sums.tolist())])
        self.meteor_p.stdin.write(f"{line}\n".encode())
        self.meteor_p.stdin.flush()
        return np.array([float(self.meteor_p.stdout.readline()) for _ in range(len(sums) + 1)])[:-1]


def _bleu(order: int, totals: Totals) -> np.ndarray:
    (said, wanted), right, guessed = np.split(totals.sum("ngrams").T, [2, 2 + _ORDERS])
    brevity = np.exp(np.minimum(0, 1 - divide(wanted, said)))
    return brevity * divide(right[:order], guessed[:order]).prod(0) ** (1 / order)
