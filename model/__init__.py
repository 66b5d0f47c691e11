"""The shared types, the networks and inference."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deixis.model.captioner import Captioner
    from deixis.model.errors import DeixisError
    from deixis.model.field.camera import Camera
    from deixis.model.field.language_field import LanguageField
    from deixis.model.grounded import GroundedModel
    from deixis.model.region import Region
    from deixis.model.results import Grounding, Instance, Label, Reply

__all__ = [
    "Camera",
    "Captioner",
    "DeixisError",
    "GroundedModel",
    "Grounding",
    "Instance",
    "Label",
    "LanguageField",
    "Region",
    "Reply",
]

_MODULES = {
    "Camera": "field.camera",
    "Captioner": "captioner",
    "DeixisError": "errors",
    "GroundedModel": "grounded",
    "Grounding": "results",
    "Instance": "results",
    "Label": "results",
    "LanguageField": "field.language_field",
    "Region": "region",
    "Reply": "results",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, so that the command line starts without torch.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
