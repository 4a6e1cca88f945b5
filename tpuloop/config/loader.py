"""From YAML or a mapping, and overrides, to a checked `Config` or one clear error."""

import importlib
import os
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import pydantic
import yaml

from tpuloop import redact
from tpuloop.config.schema import Config, keys
from tpuloop.errors import ConfigError, did_you_mean

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

_PATH_KEYS = ("run_dir", "init_from", "resume_from", "train.compile_cache")
MAX_BYTES = 256 * 1024
MAX_DEPTH = 32
MAX_VALUES = 100_000  # counted with every alias expanded

_TAG = "tag:yaml.org,2002:"
_DIGITS = r"[0-9][0-9_]*"
_INT = re.compile(r"^[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F][0-9a-fA-F_]*)$")
_FLOAT = re.compile(
    rf"^([-+]?(({_DIGITS}\.[0-9_]*|\.{_DIGITS})([eE][-+]?[0-9]+)?|{_DIGITS}[eE][-+]?[0-9]+"
    r"|\.(inf|Inf|INF))|\.(nan|NaN|NAN))$"
)


def load_config(source: ConfigSource, *overrides: str) -> Config:
    given = source if isinstance(source, Mapping) else read_yaml(Path(source).expanduser())
    values = _copy(given)
    for assignment in overrides:
        _override(values, assignment, _PATH_KEYS)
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
    line = _line_of(Path(source).expanduser(), path)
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


class _Loader(yaml.SafeLoader):
    """YAML 1.1 without its surprises: `1e-3` is a number, and `007`, `12:30` and dates are text."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            _refuse(f"values nest more than {MAX_DEPTH} deep", self.peek_event().start_mark)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, root: yaml.Node) -> Any:
        """Check the document as it will be once aliases expand, before any of it is built."""
        pending = [(root, 1)]
        for _ in range(MAX_VALUES):
            if not pending:
                return super().construct_document(root)
            node, depth = pending.pop()
            if depth > MAX_DEPTH:
                _refuse(f"aliases nest more than {MAX_DEPTH} deep", node.start_mark)
            if isinstance(node, yaml.MappingNode):
                _refuse_duplicate_keys(node)
                pending += [(child, depth + 1) for pair in node.value for child in pair]
            elif isinstance(node, yaml.SequenceNode):
                pending += [(child, depth + 1) for child in node.value]
        _refuse(f"the config expands to more than {MAX_VALUES:,} values", root.start_mark)


class _Dumper(yaml.SafeDumper):
    """Quotes any text that this loader, or a stock one, would take for something else."""


for _yaml in (_Loader, _Dumper):
    _yaml.add_implicit_resolver(_TAG + "int", _INT, list("-+0123456789"))
    _yaml.add_implicit_resolver(_TAG + "float", _FLOAT, list("-+.0123456789"))


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read the config {path}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over the limit of {MAX_BYTES // 1024} KiB for a config")
    values = _parse(data, str(path))
    if not isinstance(values, dict):
        raise ConfigError(f"{path} must hold a mapping of settings, such as `run_dir: runs/first`")
    return values


def _parse(data: str | bytes, source: str) -> Any:
    try:
        return yaml.load(data, _Loader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{source}, line {mark.line + 1}" if mark else source
        problem = " ".join(filter(None, [error.context, error.problem]))
        text = data if isinstance(data, str) else data.decode(errors="replace")
        if "'\\t'" in problem:
            problem = "YAML does not allow a tab here; use spaces"
        elif mark and "\xa0" in "".join(text.splitlines()[max(mark.line - 1, 0) : mark.line + 1]):
            problem += " (a no-break space on this line or the one before may be why)"
        raise ConfigError(f"{where}: {problem}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"{source} is not UTF-8 text, or UTF-16 with a byte-order mark: {error.reason} "
            f"at position {error.position}. Save it as UTF-8."
        ) from None
    except ValueError as error:
        raise ConfigError(f"{source}: {error}") from None


def _line_of(path: Path, keys: Sequence[str]) -> int | None:
    """The line on which a file that has been read sets a nested key, if it does."""
    node, line = yaml.compose(path.read_bytes(), _Loader), None
    for name in keys:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        found = [(key.start_mark.line + 1, value) for key, value in pairs if key.value == name]
        if not found:
            return None
        line, node = found[0]
    return line


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)


def _override(values: dict[str, Any], assignment: str, text_keys: tuple[str, ...]) -> None:
    """Apply one `dotted.key=value`. The value is YAML, except that `text_keys` take it as typed."""
    key, equals, text = assignment.partition("=")
    parts = key.split(".")
    if not equals or not all(parts):
        raise ConfigError(f"`{assignment}` is not an override: write it as dotted.key=value")
    as_typed = key in text_keys and text not in ("", "null")
    value = text if as_typed else _parse(text, f"the value of {key}")

    node: Any = values
    for depth, part in enumerate(parts):
        slot: str | int = part
        if isinstance(node, list) and part.isdecimal() and int(part) < len(node):
            slot = int(part)
        elif not isinstance(node, dict):
            parent = ".".join(parts[:depth])
            raise ConfigError(f"cannot set {key}: {parent} is {node!r}, which has no `{part}`")
        if depth == len(parts) - 1:
            node[slot] = value
        elif isinstance(node, dict) and node.get(slot) is None:
            node[slot] = {}
        node = node[slot]


def _refuse_duplicate_keys(node: yaml.MappingNode) -> None:
    lines: dict[str, int] = {}
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in lines:
                _refuse(f"`{key.value}` was already set on line {lines[key.value]}", key.start_mark)
            lines[key.value] = key.start_mark.line + 1


def _refuse(problem: str, mark: Any) -> None:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=mark)
