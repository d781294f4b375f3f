"""Builds a Transformers model again from the config in an incident."""

from __future__ import annotations

from typing import Any

from torch import nn

from whynan.errors import InputError

# Any other value names a kernel on the Hub, which would be downloaded and run.
_BUILT_IN_ATTENTION = ("eager", "sdpa")


def from_config(class_path: str, config: dict[str, Any]) -> nn.Module:
    """The model with fresh weights. Only a class that Transformers itself exports is built."""
    try:
        import transformers
    except ImportError:
        raise InputError("this incident holds a Transformers model: install transformers, or pass --model") from None

    name = class_path.rpartition(".")[2]
    kind: Any = getattr(transformers, name, None)
    if transformers.PreTrainedModel not in getattr(kind, "__mro__", ()):
        raise InputError(f"Transformers {transformers.__version__} has no model class {name}: pass --model")
    settings = _without_code(config)
    attention = config.get("attn_implementation")
    try:
        built = kind.config_class.from_dict(
            settings, attn_implementation=attention if attention in _BUILT_IN_ATTENTION else None
        )
        model: nn.Module = kind(built)
    except Exception as error:
        raise InputError(f"cannot build {name} from the incident's config: {error}") from error
    return model


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """`config` without the keys that could make Transformers fetch code."""
    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not any(word in key for word in ("implementation", "auto_map", "trust_remote_code", "quantization_config"))
    }
