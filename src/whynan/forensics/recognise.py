"""Tells what a file is from its content, and hands it to its reader. Readers are imported only when needed."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from whynan.forensics.checkpoints.safetensors_file import is_safetensors, read_safetensors
from whynan.forensics.checkpoints.stored import Contents
from whynan.forensics.configs.dialects import recipes_in
from whynan.forensics.configs.json_file import parse_json
from whynan.forensics.configs.recipe import Recipe
from whynan.forensics.files import Entry
from whynan.forensics.refusals import MAX_CONFIG, MAX_NESTING, MAX_TENSOR_INDEX, Unreadable, Unrecognised, too_deep
from whynan.forensics.text import Progress, TextFile

if TYPE_CHECKING:
    from whynan.forensics.logs.series import Series

CHECKPOINT_SUFFIXES = {".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".distcp"}
# Prose and source code quote logs and settings that are not this run's.
_PROSE_SUFFIXES = {".md", ".rst", ".html", ".ipynb", ".sh", ".slurm", ".sbatch", ".patch", ".diff", ".jinja"}
_VOCABULARY = re.compile(r"(tokenizer|vocab|added_tokens|merges)\.(json|txt)")
_PREAMBLE = re.compile(r"(?:\s+|(?:#|//)[^\n]*|/\*.*?\*/)*", re.DOTALL)
_PYTHON = re.compile(r"^(?:import [\w.]+|from [\w.]+ import |\w+ = [\w.]*TrainingArguments\()", re.MULTILINE)
_YAML_START = re.compile(r"""(?:---|%YAML|["']?[\w.-]+["']? *:(?:\s|$))""")
_SETTING = re.compile(r"fp_?16|bf_?16|learning_rate|\blr\b|batch_size|zero_optimization|_eps|model_type")
_SETTING_KEY = re.compile(r'"(?:fp16|bf16|adam_\w+|output_dir|model_type|architectures|train_\w*batch_size\w*)"\s*:')
_METRIC_KEY = re.compile(r'(?:loss\w{0,12}|norm|lr|learning.rate)"\s*:', re.IGNORECASE)
_JSON_LINE = re.compile(r'[^{]{0,80}\{\s*".*\}[\s,]*$')
_PRINTED_METRICS = re.compile(r"\{'[^\n]*(?:loss|runtime)':")
# A log's lines can pass for YAML, as in "node-1: {'loss': 2.3, 'learning_rate': 0.001}".
_LOG_LINE = re.compile(r"""loss['"]: |iteration +\d+/|\[INFO\]| \.{5,} """)
_LOG_SUFFIXES = (".log", ".out", ".err")
_NOTHING = "it is no config, log or checkpoint that whynan knows"


@dataclass
class Reading:
    """What a file turned out to hold. `shards` are the files that an index lists; `gap` is a part left unread."""

    recipes: list[Recipe] = field(default_factory=list)
    logs: list[Series] = field(default_factory=list)
    contents: Contents | None = None
    shards: list[Path] = field(default_factory=list)
    gap: str | None = None


def read(entry: Entry, progress: Progress | None) -> Reading:
    """Raises `Unrecognised` or `Unreadable`, with a reason that follows the file's name."""
    path = entry.path
    try:
        if not path.is_file():
            raise Unrecognised("it is a broken link" if not path.exists() else "it is no regular file")
        with path.open("rb") as file:
            start = file.read(64)
        if reading := _binary(path, start, progress):
            return reading
        if entry.root and (path.suffix in _PROSE_SUFFIXES or _VOCABULARY.fullmatch(path.name)):
            raise Unrecognised(_NOTHING)
        text = TextFile(path, progress)
        reading = _text(text, named=entry.root is None)
        reading.gap = "its compressed data is cut short" if text.cut_short else None
        return reading
    except OSError as error:
        raise Unreadable(error.strerror or str(error)) from None
    except Unrecognised as error:
        if _should_be_readable(path):
            raise Unreadable(str(error)) from None
        raise


def _should_be_readable(path: Path) -> bool:
    """Whether the name promises a checkpoint or a run's state, so that failing to read it is no small matter."""
    if path.suffix == ".bin":
        return bool(re.search("model|optim|training_args|scheduler", path.name))
    promised = path.name in ("trainer_state.json", ".metadata") or path.name.endswith(".index.json")
    return promised or any(suffix in CHECKPOINT_SUFFIXES - {".bin"} for suffix in path.suffixes[-2:])


def _binary(path: Path, start: bytes, progress: Progress | None) -> Reading | None:
    if start.startswith(b"version https://git-lfs"):
        raise Unrecognised("it is a Git LFS pointer; fetch the real file with `git lfs pull`")
    if is_safetensors(start):
        return Reading(contents=read_safetensors(path))
    if path.suffix == ".distcp":
        if not (path.parent / ".metadata").is_file():
            raise Unreadable("the .metadata file that describes it is missing")
        return Reading(shards=[path.parent / ".metadata"])
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return _pickled(path)
    if start[4:8] == b"\0\0\0\0":
        from whynan.forensics.logs.tensorboard import is_event_file, read_events

        if is_event_file(start):
            if not (logs := read_events(path, progress)):
                raise Unrecognised("it is a TensorBoard file with no loss, gradient norm, learning rate or loss scale")
            return Reading(logs=logs)
    return None


def _pickled(path: Path) -> Reading:
    from whynan.forensics.checkpoints import arguments, distributed, torch_file

    with path.open("rb") as file:
        saved = torch_file.load_object(file)
    if distributed.is_metadata(saved):
        return Reading(contents=distributed.read_distributed(path, saved))
    if recipe := arguments.pickled_arguments(path, saved):
        return Reading([recipe])
    return Reading(contents=torch_file.describe(path, saved))


def _text(file: TextFile, named: bool) -> Reading:
    """Try the formats that the beginning allows. Anything may open a log, so that is the last resort."""
    preamble = _PREAMBLE.match(file.head[:20_000])
    body = file.head[preamble.end() if preamble else 0 :]
    if re.match(rf'(?:\[\s*|\{{\s*"\w*"\s*:\s*){{{MAX_NESTING + 1}}}', body):
        raise too_deep()
    if reading := _records(file, body):
        return reading
    suffix = next((suffix for suffix in reversed(file.path.suffixes) if suffix not in (".gz", ".bz2", ".xz")), "")
    readers = {
        _json: body.startswith("{") and not _PRINTED_METRICS.match(body),
        _script: suffix == ".py" or _PYTHON.search(file.head),
        _yaml: suffix in (".yml", ".yaml") or (_YAML_START.match(body) and not _LOG_LINE.search(body)),
    }
    problems: list[Unreadable] = []
    for reader in (reader for reader, likely in readers.items() if likely):
        try:
            if reading := reader(file, body):
                return reading
            if reader is _json or suffix in (".py", ".yml", ".yaml"):
                raise Unrecognised("it holds no training settings that whynan knows")
        except Unreadable as problem:
            problems.append(problem)
    try:
        if suffix not in (".py", ".yml", ".yaml") and (reading := _log(file)):
            return reading
    except Unreadable as problem:
        if not problems or suffix in _LOG_SUFFIXES:
            raise
        problems.append(problem)
    if problems and suffix not in _LOG_SUFFIXES and (named or _SETTING.search(file.head)):
        raise problems[-1] if suffix in (".yml", ".yaml") else problems[0]
    raise Unrecognised(_NOTHING)


def _records(file: TextFile, body: str) -> Reading | None:
    """Metrics in JSON: Trainer's state, an array of records, or a record on each line."""
    lines = [line for line in body.split("\n", 50)[:50] if line.strip()]
    whole = sum(bool(_JSON_LINE.match(line)) for line in lines)
    has_metrics = _METRIC_KEY.search(body)
    state = body.startswith("{") and re.search(r"""["']log_history["']\s*:""", body)
    array = re.match(r"\[\s*\{", body)
    one_a_line = not re.match(r"\{\s*\n", body) and whole >= max(0.7 * (len(lines) - 1), 1 if has_metrics else 2)
    if not (state or array or one_a_line) or (len(lines) == 1 and not (state or array) and _SETTING_KEY.search(body)):
        return None
    from whynan.forensics.logs.json_records import read_json_history, read_json_lines

    if state:
        return Reading(logs=read_json_history(file))
    if logs := has_metrics and (read_json_history if array else read_json_lines)(file):
        return Reading(logs=logs)
    if len(lines) == 1 and not array:
        return None
    raise Unrecognised("its JSON records have no loss, gradient norm, learning rate or loss scale")


def _json(file: TextFile, body: str) -> Reading | None:
    if re.search(r'"weight_map"\s*:', body):
        return _shard_index(file)
    text = file.whole("a config", MAX_CONFIG)
    if len(text) > 2 * len(file.head) and not _SETTING_KEY.search(text):
        return None
    recipes = recipes_in(file.path, parse_json(text))
    return Reading(recipes) if recipes else None


def _shard_index(file: TextFile) -> Reading:
    text = file.whole("an index of shards", MAX_TENSOR_INDEX)
    try:
        names = sorted({Path(name).name for name in json.loads(text)["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise Unreadable("its index of shards is corrupt") from None
    shards = [file.path.parent / name for name in names]
    if missing := [shard.name for shard in shards if not shard.is_file()]:
        raise Unreadable(f"{len(missing)} of the shards that it lists are missing, such as {missing[0]}")
    return Reading(shards=shards)


def _script(file: TextFile, body: str) -> Reading | None:
    from whynan.forensics.configs.script import read_script

    recipes = read_script(file.path, file.whole("a script", MAX_CONFIG))
    return Reading(recipes) if recipes else None


def _yaml(file: TextFile, body: str) -> Reading | None:
    from whynan.forensics.configs.yaml_file import parse_yaml

    recipes = recipes_in(file.path, parse_yaml(file.whole("a config", MAX_CONFIG)))
    return Reading(recipes) if recipes else None


def _log(file: TextFile) -> Reading | None:
    from whynan.forensics.logs.console import read_console
    from whynan.forensics.logs.csv_file import find_layout, read_csv

    if layout := find_layout(file):
        return Reading(logs=read_csv(file, layout))
    logs, recipes = read_console(file)
    return Reading(recipes, logs) if logs or recipes else None
