"""More that can answer a benchmark: a recognizer, an attention captioner, or always the commonest labels."""

from collections.abc import Callable

from PIL import Image

from deixis.data.identity import ImageSet
from deixis.eval.answers import Row
from deixis.eval.benchmark import Benchmark
from deixis.eval.benchmarks.captions import Captions
from deixis.eval.benchmarks.looking import Looking, peaks_row
from deixis.eval.benchmarks.recognition import Recognition, commonest_labels
from deixis.eval.cases import hash_json
from deixis.eval.fingerprint import hash_companion
from deixis.eval.options import Contestant
from deixis.eval.subjects import Ask, Subject
from deixis.model.captioner import BEAMS, MAX_WORDS, Captioner
from deixis.model.checkpoint import TRAINED_IMAGES
from deixis.model.companions import Companion, require_companion
from deixis.model.errors import DeixisError
from deixis.model.recognizer import Recognizer, require_recognizer


def choose_companion(contestant: Contestant, benchmark: Benchmark) -> Subject | None:
    """None if it is for another kind of model to answer."""
    recognizes, options = isinstance(benchmark, Recognition), benchmark.options
    if contestant.commonest and not recognizes:
        raise DeixisError("--commonest is for recognition")
    if contestant.captioner and (options.instruction or not isinstance(benchmark, Captions | Looking)):
        raise DeixisError("--captioner is for captions and attention, and takes no --instruction")
    if options.beams and not contestant.captioner:
        raise DeixisError("--beams is for --captioner")
    if not (recognizes or contestant.captioner):
        return None
    if contestant.base or contestant.true_boxes or contestant.one_at_a_time:
        raise DeixisError("--base, --true-boxes and --one-at-a-time are for the grounded model")
    if contestant.commonest:
        row = {"text": ", ".join(commonest_labels(contestant.commonest, options.top_k))}
        return Subject("the commonest labels", hash_json(row), lambda: _each(lambda _: row))
    folder = require_recognizer(contestant.model) if recognizes else require_companion("captioner", contestant.model)

    def load_recognizer() -> Ask:
        recognizer = Recognizer.from_pretrained(contestant.model)

        def answer(image: Image.Image) -> Row:
            labels = recognizer.name(recognizer.encode(image), image.size, options.top_k, search=options.search)
            return {"text": ", ".join(one.text for one in labels), "scores": [one.score for one in labels]}

        return _each(answer)

    def load_captioner() -> Ask:
        captioner = Captioner.from_pretrained(contestant.model)

        def answer(image: Image.Image) -> Row:
            reply = captioner.caption(image, options.beams or BEAMS, options.max_new_tokens or MAX_WORDS)
            return peaks_row(reply, image.size) if isinstance(benchmark, Looking) else {"text": reply.text}

        return _each(answer)

    kind: Companion = "recognizer" if recognizes else "captioner"
    return Subject(
        f"the {kind} of {contestant.model}" if contestant.model else f"the shipped {kind}",
        hash_companion(kind, folder),
        load_recognizer if recognizes else load_captioner,
        ImageSet.read(folder / TRAINED_IMAGES),
    )


def _each(answer: Callable[[Image.Image], Row]) -> Ask:
    return lambda image, cases: [answer(image)] * len(cases)
