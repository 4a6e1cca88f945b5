"""Every setting, with its type and default. docs/config.md explains them."""

import dataclasses
import enum
import math
import numbers
import re
from collections.abc import Iterator
from typing import Annotated, Any, Literal

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from tpuloop import redact
from tpuloop.errors import did_you_mean

TRACKERS = "tensorboard", "wandb"
_MANY = 1000  # an array with this many values is data, and not a setting


def _whole(value: Any) -> Any:
    """People write 1e4 steps."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _has_target(node: dict[str, Any]) -> dict[str, Any]:
    if "_target_" not in node:
        raise ValueError("needs a `_target_` that names a class or function")
    return node


def _one_or_named(node: dict[str, Any]) -> dict[str, Any]:
    if "_target_" in node or not any(isinstance(each, dict) for each in node.values()):
        return _has_target(node)
    for name, each in node.items():
        if not (each is None or (isinstance(each, dict) and "_target_" in each)):
            raise ValueError(f"needs a `_target_`, for itself or for each set, and {name} has none")
    return node


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else [] if value is None else value


def _device(name: str) -> str:
    if not re.fullmatch(r"auto|tpu|cpu|(xla|cuda)(:\d+)?", name):
        raise ValueError(f"should be auto, tpu, xla, xla:N, cuda, cuda:N or cpu, not {name!r}")
    return name


def _switch_or_auto(value: Any) -> Any:
    if not (isinstance(value, bool) or value == "auto"):
        raise ValueError(f"should be true, false or auto, not {value!r}")
    return value


def _not_a_switch(value: Any) -> Any:
    switches = "true", "false", "on", "off", "yes", "no", "none"
    if value is not None and str(value).lower() in switches:
        raise ValueError(f"should be auto, a folder, a bucket, or null, not {value!r}")
    return value


def _switch_or_names(value: Any) -> Any:
    names = [value] if isinstance(value, str) else value
    is_list = isinstance(names, list) and all(isinstance(name, str) for name in names)
    if not (isinstance(value, bool) or is_list):
        raise ValueError(f"should be true, false or the names of classes, not {value!r}")
    return names


def _count_or_auto(value: Any) -> Any:
    value = _whole(value)
    if not ((type(value) is int and value >= 1) or value == "auto"):
        raise ValueError(f"should be auto, or a whole number from 1 on, not {value!r}")
    return value


def _trackers(nodes: list[Any]) -> list[Any]:
    for node in nodes:
        if isinstance(node, str) and node not in TRACKERS:
            hint = did_you_mean(node, TRACKERS)
            raise ValueError(
                f"takes tensorboard, wandb, and trackers with a `_target_`, not {node}.{hint}"
            )
    return nodes


def _step_range(steps: list[int]) -> list[int]:
    if len(steps) != 2 or steps[0] > steps[1]:
        raise ValueError(f"should be [first_step, last_step], not {steps}")
    return steps


Count = Annotated[int, BeforeValidator(_whole), Field(ge=1)]
Natural = Annotated[int, BeforeValidator(_whole), Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Location = Annotated[str, Field(min_length=1)]
Target = Annotated[dict[str, Any], AfterValidator(_has_target)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", strict=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_means_defaults(cls, values: Any) -> Any:
        return {} if values is None else values


class Interval(Section):
    every_steps: Count | None = None
    every_epochs: Count | None = None

    @model_validator(mode="after")
    def _one_unit(self) -> "Interval":
        if self.every_steps and self.every_epochs:
            raise ValueError("takes every_steps or every_epochs, not both: set one to null")
        return self


class Data(Section):
    train: Target | None = None
    eval: Annotated[dict[str, Any], AfterValidator(_one_or_named)] | None = None
    batch_size: Count
    workers: Natural | None = None
    shuffle: bool = True
    collate: Any = None
    eval_collate: Any = None  # None: as `collate`. "default": the built-in one


class Train(Section):
    steps: Count | None = None
    epochs: Positive | None = None
    max_minutes: Positive | None = None
    accumulate: Count = 1
    clip_norm: Positive | None = None
    precision: Literal["fp32", "bf16", "fp16"] = "fp32"
    compile: Annotated[bool | Literal["auto"], BeforeValidator(_switch_or_auto)] = False
    compile_cache: Annotated[Location | None, BeforeValidator(_not_a_switch)] = "auto"
    deterministic: Annotated[bool | Literal["auto"], BeforeValidator(_switch_or_auto)] = "auto"
    skip: Literal["nonfinite", "spikes"] | None = None
    recompute: Annotated[bool | list[str], BeforeValidator(_switch_or_names)] = False

    @model_validator(mode="after")
    def _one_length(self) -> "Train":
        if self.steps is None and self.epochs is None:
            raise ValueError("needs a length: set train.steps or train.epochs")
        if self.steps and self.epochs:
            raise ValueError("takes train.steps or train.epochs, not both: set one to null")
        return self


class Eval(Interval):
    batch_size: Count | None = None
    best: str | None = None
    mode: Literal["min", "max"] | None = None
    patience: Count | None = None

    @model_validator(mode="after")
    def _can_be_judged(self) -> "Eval":
        if self.best and not self.best.startswith("eval/"):
            raise ValueError(f"watches eval metrics only. Did you mean eval.best=eval/{self.best}?")
        if self.best and not self.mode and not self.best.endswith("loss"):
            raise ValueError(f"needs eval.mode (min or max) to know what is best for {self.best}")
        if self.patience and not self.best:
            raise ValueError("needs eval.best, the metric that eval.patience watches")
        if self.patience and not (self.every_steps or self.every_epochs):
            raise ValueError("needs eval.every_steps or eval.every_epochs for eval.patience")
        return self


class Checkpoint(Interval):
    every_minutes: Positive | None = 10.0
    keep_last: Count | None = 3
    keep_every_steps: Count | None = None
    frozen: bool = True


class Log(Section):
    every_steps: Count = 10
    to: Annotated[list[Any], AfterValidator(_trackers)] = []
    profile: Annotated[list[Count], AfterValidator(_step_range)] | None = None


class Parallel(Section):
    processes: Annotated[int | Literal["auto"], BeforeValidator(_count_or_auto)] = 1
    shard: bool = False
    timeout_s: Positive = 1800.0


class Config(Section):
    run_dir: Location
    seed: Annotated[Natural, Field(lt=2**64)] = 0
    device: Annotated[str, AfterValidator(_device)] = "auto"
    engine: str | None = None
    init_from: Location | None = None
    init_skip: list[str] = []
    init_prefix: str | None = None
    resume_from: Location | None = None
    resume_reset: Annotated[list[Literal["data", "scheduler"]], BeforeValidator(_listed)] = []
    model: Target | None = None
    data: Data
    optimizer: Target | None = None
    scheduler: Target | None = None
    train: Train
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    parallel: Parallel = Parallel()
    params: Annotated[dict[str, Any], BeforeValidator(lambda v: {} if v is None else v)] = {}

    @model_validator(mode="after")
    def _one_origin(self) -> "Config":
        is_plain = self.resume_from and not is_pattern(self.resume_from)
        if self.init_from and is_plain and self.checkpoint.frozen:
            raise ValueError("set init_from or resume_from, not both")
        if self.resume_reset and not self.resume_from:
            raise ValueError("resume_reset needs resume_from, and a new run_dir for the branch")
        if (self.init_skip or self.init_prefix) and not self.init_from:
            raise ValueError("init_skip and init_prefix need init_from")
        return self


def is_pattern(location: str | None) -> bool:
    return "*" in (location or "")


def settings(section: Any) -> Any:
    """A config as it may be written down: in plain values, and without its secrets."""
    return redact.withhold(plain(section))


def plain(section: Any) -> Any:
    """A config as YAML can hold it. Objects from Python that are not values go by name."""
    if isinstance(section, Section | dict):
        return {plain(key): plain(value) for key, value in dict(section).items()}
    if isinstance(section, list | tuple):
        return [plain(value) for value in section]
    if section is None or type(section) in (bool, int, float, str):
        return section
    if hasattr(section, "__qualname__"):
        return f"{section.__module__}.{section.__qualname__}"
    if hasattr(section, "tolist") and math.prod(getattr(section, "shape", [_MANY])) < _MANY:
        return plain(section.tolist())  # NumPy's and torch's numbers
    if dataclasses.is_dataclass(section):
        return {f.name: plain(getattr(section, f.name)) for f in dataclasses.fields(section)}
    if isinstance(section, set | frozenset):
        return sorted(map(plain, section), key=repr)
    if isinstance(section, enum.Enum | numbers.Number | range) or type(section).__name__ == "dtype":
        return str(section)
    return f"<{type(section).__qualname__}>"


def keys(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """The dotted name of every setting."""
    for name, field in section.model_fields.items():
        kind = field.annotation
        if isinstance(kind, type) and issubclass(kind, Section):
            yield from keys(kind, f"{prefix}{name}.")
        else:
            yield prefix + name
