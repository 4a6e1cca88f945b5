"""From a file or a mapping, and overrides, to a checked `Config` or one clear error."""

import importlib
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pydantic

from tpuloop import redact
from tpuloop.config import yaml_file
from tpuloop.config.schema import Config, keys
from tpuloop.errors import ConfigError, did_you_mean

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_PATH_KEYS = ("run_dir", "init_from", "resume_from", "train.compile_cache")


def load_config(source: ConfigSource, *overrides: str) -> Config:
    given = source if isinstance(source, Mapping) else yaml_file.read(Path(source).expanduser())
    values = _copy(given)
    for assignment in overrides:
        yaml_file.override(values, assignment, _PATH_KEYS)
    redact.remember(values)
    if missing := redact.withheld_keys(values):
        raise ConfigError(
            f"this config was saved without its secrets. Give {' and '.join(missing)} again, in "
            f"the file or as an override: {missing[0]}=..."
        )
    texts = {text for _, text in redact.leaves(values.get("params")) if isinstance(text, str)}
    _refuse_interpolation(values, "", texts)
    try:
        return Config.model_validate({"data": None, "train": None, **values})
    except pydantic.ValidationError as error:
        # A misspelt key comes first: it is often why another is missing.
        problem = min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")
        path = [str(part) for part in problem["loc"]]
        raise ConfigError(_where(source, path, overrides) + _explain(problem, path)) from None


def load_job(source: ConfigSource, *overrides: str) -> Config:
    """`load_config`, and let targets name modules beside the config or in the working directory."""
    config = load_config(source, *overrides)
    folders = [Path.cwd()]
    if not isinstance(source, Mapping):
        folders.append(Path(source).expanduser().absolute().parent)
    for folder in map(str, folders):
        if folder not in sys.path:
            sys.path.insert(0, folder)
    importlib.invalidate_caches()
    return config


def _copy(value: Any) -> Any:
    """Copy the containers, so that an override changes neither a YAML alias nor a user's dict."""
    if isinstance(value, Mapping):
        return {key: _copy(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_copy(item) for item in value]
    return os.fspath(value) if isinstance(value, Path) else value


def _refuse_interpolation(value: Any, key: str, texts: set[str]) -> None:
    """`texts` are those of params, which may be templates of the job's own."""
    if isinstance(value, str) and "${" in value and value not in texts:
        raise ConfigError(
            f"{key}: ${{...}} is not expanded. Write the value out, or share it with a YAML "
            "anchor. If you mean this very text, put it under params, and share it from there."
        )
    if isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            _refuse_interpolation(item, f"{key}.{name}" if key else str(name), texts)


def _where(source: ConfigSource, path: Sequence[str], overrides: Sequence[str]) -> str:
    """The file and line that set a key, unless an override touched that key."""
    if isinstance(source, Mapping):
        return ""
    for assignment in overrides:
        key = assignment.partition("=")[0].split(".")
        if all(ours == theirs for ours, theirs in zip(path, key, strict=False)):
            return ""
    line = yaml_file.line_of(Path(source).expanduser(), path)
    return f"{source}, line {line}: " if line else ""


def _explain(problem: Mapping[str, Any], path: Sequence[str]) -> str:
    key = ".".join(path)
    if problem["type"] == "extra_forbidden":
        return f"{key} is not a setting.{_suggest(path)}"
    if problem["type"] == "missing":
        return f"{key} is required"
    if problem["type"] == "value_error":
        return f"{key} {problem['ctx']['error']}".lstrip()
    if problem["type"] in ("model_type", "dict_type"):
        return f"{key} should be a mapping, not {problem['input']!r}"
    should = problem["msg"].removeprefix("Input").removeprefix("String")
    return f"{key}{should}, not {problem['input']!r}"


def _suggest(path: Sequence[str]) -> str:
    """A key of that name in another section, or else one with a similar name in this section."""
    known = [key.split(".") for key in keys()]
    parent, name = list(path[:-1]), path[-1]
    siblings = {key[len(parent)] for key in known if key[: len(parent)] == parent}
    if elsewhere := [".".join(key) for key in known if key[-1] == name]:
        return f" Did you mean {' or '.join(elsewhere)}?"
    return did_you_mean(name, siblings) or " Settings of your own belong under params."
