"""The benchmarks by name. This imports nothing heavy, so that the command line can list them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from deixis.eval.benchmark import Benchmark

# Each one's class in `benchmarks/`, and what it measures.
BENCHMARKS = {
    "rec": ("referring.Comprehension", "RefCOCO, RefCOCO+ and RefCOCOg boxes: accuracy at IoU 0.5."),
    "res": ("referring.Segmentation", "RefCOCO, RefCOCO+ and RefCOCOg masks: cIoU and gIoU."),
    "gres": ("referring.Generalized", "gRefCOCO: expressions with no target, or many."),
    "reasonseg": ("reasonseg.ReasonSeg", "ReasonSeg: masks for questions that need reasoning."),
    "phrases": ("phrases.Phrases", "Flickr30k Entities: recall under both protocols."),
    "categories": ("categories.Categories", "COCO or LVIS class names as phrases: gIoU, false alarms, AP."),
    "regions": ("regions.Regions", "Naming and captioning a point, box, scribble or mask."),
    "grounding-bench": ("grounding_bench.GroundingBench", "Grounded recall, precision and F1 of descriptions."),
    "ferret-bench": ("chat.FerretBench", "Ferret-Bench: chat about regions, rated by a judge."),
    "llava-bench": ("chat.LlavaBench", "LLaVA-Bench: chat, rated by a judge."),
    "pope": ("pope.Pope", "POPE: yes or no questions about objects that may be absent."),
    "captions": ("captions.Captions", "COCO captions: BLEU, METEOR, ROUGE-L and CIDEr."),
    "attention": ("looking.Looking", "How often a caption's noun looks into its object's box."),
    "recognition": ("recognition.Recognition", "Open-ended labels: recall, precision and F1 at k."),
    "retention": ("retention.Retention", "How far plain chat has drifted from the base model."),
}


def benchmark_class(name: str) -> "type[Benchmark]":
    module, _, kind = BENCHMARKS[name][0].partition(".")
    return getattr(import_module(f"deixis.eval.benchmarks.{module}"), kind)
