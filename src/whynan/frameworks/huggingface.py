"""Transformers checkpoints: loading one, making batches for it, and saving it."""

from __future__ import annotations

import copy
import itertools
import math
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from whynan.errors import InputError
from whynan.frameworks.sample_text import Sample

_SEQ2SEQ, _CAUSAL, _MASKED = "AutoModelForSeq2SeqLM", "AutoModelForCausalLM", "AutoModelForMaskedLM"
_MAPPINGS = {
    _SEQ2SEQ: "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
    _MASKED: "MODEL_FOR_MASKED_LM_MAPPING",
    _CAUSAL: "MODEL_FOR_CAUSAL_LM_MAPPING",
}
_LONGEST, _BATCH, _MASK_EVERY, _IGNORED = 256, 4, 6, -100
# By class name, because these have moved between releases of the Hub client and its HTTP library.
_REASONS = {
    "GatedRepoError": "it is gated: accept its licence on the Hugging Face Hub, then run `hf auth login`",
    "RepositoryNotFoundError": "there is no such folder, and no such public model on the Hugging Face Hub",
    "HFValidationError": "there is no such folder, and it is not a valid name on the Hugging Face Hub",
    "HfHubHTTPError": "there is no such folder, and the Hugging Face Hub refused that name",
    "LocalEntryNotFoundError": "it is not a folder or in the local cache, and the Hugging Face Hub cannot be reached",
}

Place = tuple[str, str]


@dataclass
class Checkpoint:
    """A Transformers model. `loader` is the class whose `from_pretrained` made it, and `task` its Auto class's name."""

    source: str
    model: Any
    tokenizer: Any
    loader: Any
    task: str | None = None
    trust_remote_code: bool = False

    def batches(self, samples: Sequence[Sample]) -> list[dict[str, torch.Tensor]]:
        """At least two batches if there are two samples, so that one can be kept from the solver."""
        count = min(max(math.ceil(len(samples) / _BATCH), 2), len(samples))
        edges = [len(samples) * index // count for index in range(count + 1)]
        return [self._batch(samples[start:end]) for start, end in itertools.pairwise(edges)]

    def settings(self, places: Collection[Place]) -> dict[str, list[Place]]:
        """Which config field sets which of these (module, attribute) numbers, found by building with it changed."""

        def read(model: nn.Module, place: Place) -> Any:
            return getattr(model.get_submodule(place[0]), place[1], None)

        wanted, found = {read(self.model, place) for place in places}, {}
        for name, value in _numbers(self.model.config):
            if value in wanted:
                with torch.device("meta"), _quiet():
                    probe = type(self.model)(_scaled_config(self.model.config, {name: 2.0}))
                if changed := [place for place in places if read(probe, place) != read(self.model, place)]:
                    found[name] = changed
        return found

    def save(self, folder: Path, factors: Mapping[str, float]) -> None:
        """Save the weights as they are now, with each of these config fields multiplied by its factor."""
        original = self.model.config
        self.model.config = _scaled_config(original, factors)
        self.model.config.whynan_export = "Rescaled for inference. Fine-tune the original checkpoint instead."
        try:
            with _quiet():
                self.model.save_pretrained(folder)
        finally:
            self.model.config = original
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)

    def reload(self, folder: Path, dtype: torch.dtype) -> nn.Module:
        with _quiet():
            model = self.loader.from_pretrained(folder, dtype=dtype, trust_remote_code=self.trust_remote_code)
        reloaded: nn.Module = model.to(self.model.device)
        return reloaded

    def _batch(self, samples: Sequence[Sample]) -> dict[str, torch.Tensor]:
        is_pair = self.model.config.is_encoder_decoder
        texts = [sample.prompt if is_pair else f"{sample.prompt} {sample.answer}".strip() for sample in samples]
        tokens, mask = self._encode(texts)
        batch = {"input_ids": tokens, "attention_mask": mask}
        if is_pair:
            answers, counted = self._encode([sample.answer or sample.prompt for sample in samples])
            if self.task == _SEQ2SEQ:
                return batch | {"labels": answers.masked_fill(counted == 0, _IGNORED)}
            return batch | {"decoder_input_ids": answers}
        if self.task == _CAUSAL and tokens.shape[1] > 1:
            return batch | {"labels": tokens.masked_fill(mask == 0, _IGNORED)}
        if self.task == _MASKED and self.tokenizer.mask_token_id is not None and tokens.shape[1] > 1:
            hidden = (torch.arange(tokens.shape[1]) % _MASK_EVERY == 1) & (mask == 1)
            masked = tokens.masked_fill(hidden, self.tokenizer.mask_token_id)
            return batch | {"input_ids": masked, "labels": tokens.masked_fill(~hidden, _IGNORED)}
        return batch

    def _encode(self, texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        """Padded here, because a tokenizer without a padding token would have to be changed, and it is exported."""
        positions = getattr(self.model.config, "max_position_embeddings", None) or _LONGEST + 2
        encoded = self.tokenizer(texts, truncation=True, max_length=min(_LONGEST, positions - 2))["input_ids"]
        if not all(encoded):
            raise InputError(f"the tokenizer of {self.source} finds no token in a line of the text")
        rows = [torch.tensor(row) for row in encoded]
        tokens = nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=self.tokenizer.pad_token_id or 0)
        return tokens, nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)


def load(source: str, trust_remote_code: bool = False) -> Checkpoint:
    """Load a text model by name or folder, in float32. Raises `InputError` with the cause in one line."""
    try:
        import transformers
    except ImportError:
        raise InputError("loading a model by name needs Transformers: pip install 'whynan[transformers]'") from None
    if Path(source).is_dir() and not Path(source, "config.json").is_file():
        raise InputError(f"cannot load {source}: the folder has no config.json")
    options = {"trust_remote_code": trust_remote_code}
    try:
        with _quiet():
            loader, task = _loader(transformers.AutoConfig.from_pretrained(source, **options))
            model, notes = loader.from_pretrained(source, dtype=torch.float32, output_loading_info=True, **options)
            if model.main_input_name != "input_ids":
                raise InputError(
                    f"it takes {model.main_input_name}, not text: pass file.py:function to give it batches"
                )
            if missing := sorted(notes["missing_keys"]):
                raise InputError(f"it lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}")
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **options)
            if len(tokenizer.get_vocab().keys() - set(tokenizer.all_special_tokens)) < 2:
                raise InputError("it has no tokenizer: save one beside it, or pass file.py:function to give it batches")
    except Exception as error:
        raise InputError(f"cannot load {source}: {_reason(error)}") from error
    return Checkpoint(source, model, tokenizer, loader, task, trust_remote_code)


def as_checkpoint(model: nn.Module, source: str) -> Checkpoint | None:
    """A checkpoint without a tokenizer, if the user's own code built a Transformers model."""
    is_pretrained = any(kind.__name__ == "PreTrainedModel" for kind in type(model).__mro__)
    return Checkpoint(source, model, None, type(model)) if is_pretrained else None


def kept_in_float32(model: nn.Module, dtype: torch.dtype) -> frozenset[str]:
    """The parameters that `from_pretrained(dtype=dtype)` would leave in float32."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    patterns = [rf"(^|\.){re.escape(name)}($|\.)" for key in lists for name in getattr(model, key, None) or ()]
    return frozenset(name for name, _ in model.named_parameters() if any(re.search(p, name) for p in patterns))


def _loader(config: Any) -> tuple[Any, str | None]:
    """The class that the checkpoint was saved from, so that an export keeps its head; else the first that fits."""
    import transformers

    remote = getattr(config, "auto_map", None) or {}
    kinds = {task: getattr(transformers, table).get(type(config), None) for task, table in _MAPPINGS.items()}
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    for task, kind in kinds.items():
        if kind is saved if saved else kind or task in remote:
            return getattr(transformers, task), task
    return saved or transformers.AutoModel, None


def _reason(error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    if "trust_remote_code" in str(error):
        return "it comes with code of its own; if you trust that code, pass --trust-remote-code"
    known = next((reason for kind, reason in _REASONS.items() if kind in kinds), None)
    return known or (str(error).strip().splitlines() or [type(error).__name__])[0]


def _numbers(config: Any, prefix: str = "") -> Iterator[tuple[str, float]]:
    for name, value in vars(config).items():
        if type(value) is float:
            yield prefix + name, value
        elif name in getattr(config, "sub_configs", ()) and hasattr(value, "__dict__"):
            yield from _numbers(value, f"{prefix}{name}.")


def _scaled_config(config: Any, factors: Mapping[str, float]) -> Any:
    config = copy.deepcopy(config)
    for path, factor in factors.items():
        *parents, name = path.split(".")
        holder = config
        for parent in parents:
            holder = getattr(holder, parent)
        setattr(holder, name, getattr(holder, name) * factor)
    return config


@contextmanager
def _quiet() -> Iterator[None]:
    """Without Transformers' notes and, unless a terminal shows them, its progress bars."""
    from transformers.utils import logging

    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    if not sys.stderr.isatty():
        logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
