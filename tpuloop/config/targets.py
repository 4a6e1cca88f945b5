"""Build the objects that a config names with `_target_`."""

import contextlib
import functools
import importlib
import inspect
import pkgutil
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import nn

from tpuloop.errors import ConfigError, Error, brief, did_you_mean

# The optional libraries that configs name, with their names for pip.
_PACKAGES = {name: name for name in ("transformers", "peft", "datasets", "torchvision")}
_PACKAGES |= {"sklearn": "scikit-learn"}


def instantiate(node: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call a node's `_target_` with its other keys, building nested nodes first.

    `_args_` lists positional arguments, and `_partial_: true` gives a `functools.partial` in place
    of the call. `_meta_: true` leaves new parameters on the meta device. `args` go before
    `_args_`, and `kwargs` replace keys of the same name.
    """
    return build(node, "", *args, given=kwargs)


def build(
    node: Any,
    key: str,
    *args: Any,
    given: Mapping[str, Any] | None = None,
    offered: Mapping[str, Any] | None = None,
) -> Any:
    """`instantiate`, naming `key` in errors. Any target that takes an `offered` name gets it."""
    if type(node) in (list, tuple):
        items = (build(item, f"{key}.{i}", offered=offered) for i, item in enumerate(node))
        return type(node)(items)
    if not isinstance(node, dict):
        return node
    if "_target_" in node and "_meta_" in node:
        rest = {name: value for name, value in node.items() if name != "_meta_"}
        with _on_meta(node, key):
            return build(rest, key, *args, given=given, offered=offered)
    kwargs = {
        name: build(value, f"{key}.{name}".lstrip("."), offered=offered)
        for name, value in node.items()
    }
    if "_target_" not in kwargs:
        return kwargs

    target = locate(kwargs.pop("_target_"), f"{key}._target_".lstrip("."))
    key = key or _name(target)
    partial, positional = kwargs.pop("_partial_", False), kwargs.pop("_args_", [])
    if not isinstance(partial, bool) or not isinstance(positional, list | tuple):
        raise ConfigError(f"{key}: _partial_ should be true or false, and _args_ a list")
    kwargs.update(given or {})
    parameters = _check_arguments(target, kwargs, key)
    if partial:
        return functools.partial(target, *args, *positional, **kwargs)
    for name, value in (offered or {}).items():
        if name in parameters and name not in kwargs:
            if parameters.index(name) == 0:
                args = (value, *args)  # first, so that _args_ can follow it
            else:
                kwargs[name] = value
    try:
        return target(*args, *positional, **kwargs)
    except Error:
        raise
    except Exception as error:
        raise ConfigError(f"{key}: calling {_name(target)} raised {_brief(error)}") from error


def _on_meta(node: dict[str, Any], key: str) -> contextlib.AbstractContextManager[Any]:
    """Each new parameter moves to the meta device, before its memory is touched."""
    if not isinstance(node["_meta_"], bool) or (node["_meta_"] and node.get("_partial_")):
        raise ConfigError(f"{key}: _meta_ should be true or false, and cannot go with _partial_")
    if not node["_meta_"]:
        return contextlib.nullcontext()

    def to_meta(module: nn.Module, name: str, parameter: Any) -> Any:
        if parameter.is_meta or nn.parameter.is_lazy(parameter):
            return None
        if any(f.f_code.co_name == "from_pretrained" for f, _ in traceback.walk_stack(None)):
            raise ConfigError(
                f"{key}: _meta_ would throw away the weights that from_pretrained loads. Build the "
                "model with from_config, and name its weights in init_from."
            )
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    return nn.modules.module.register_module_parameter_registration_hook(to_meta)


def locate(name: Any, key: str) -> Callable[..., Any]:
    """The class or function with this dotted name."""
    if callable(name):
        return name
    if not isinstance(name, str) or not all(part.isidentifier() for part in name.split(".")):
        raise ConfigError(f"{key} should be a dotted name such as torch.optim.AdamW, not {name!r}")
    found: Any = None
    parts = name.split(".")
    for count, part in enumerate(parts, 1):
        if count > 1 and hasattr(found, part):
            found = getattr(found, part)
        else:
            found = _import(".".join(parts[:count]), found, key)
    if not callable(found):
        raise ConfigError(f"{key}: {name} is not a class or a function")
    return found


def _import(name: str, parent: Any, key: str) -> Any:
    owner, _, last = name.rpartition(".")
    try:
        return importlib.import_module(name)
    except Exception as error:
        if not (isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}.")):
            raise ConfigError(f"{key}: importing {name} raised {_brief(error)}") from error
    if owner:
        raise ConfigError(f"{key}: {owner} has no {last}.{did_you_mean(last, dir(parent))}")
    if name in _PACKAGES:
        raise ConfigError(f"{key}: {name} is not installed: pip install {_PACKAGES[name]}")
    hint = did_you_mean(name, (module.name for module in pkgutil.iter_modules()))
    raise ConfigError(
        f"{key}: there is no module {name}, installed, beside the config or in the working "
        f"directory.{hint}"
    )


def _check_arguments(target: Callable[..., Any], names: Iterable[str], key: str) -> list[str]:
    """Refuse a name that `target` does not take. Returns the names of its parameters."""
    try:
        parameters = inspect.signature(target).parameters
    except (TypeError, ValueError):  # some built-ins have no signature
        return []
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    for name in names:
        if name not in parameters and not takes_any:
            hint = did_you_mean(name, parameters) or f" It takes: {', '.join(parameters)}."
            raise ConfigError(f"{key}.{name}: {_name(target)} has no such argument.{hint}")
    return list(parameters)


def _brief(error: Exception) -> str:
    package = _PACKAGES.get(error.name or "") if isinstance(error, ModuleNotFoundError) else None
    return brief(error) + (f". Install it: pip install {package}" if package else "")


def _name(target: Callable[..., Any]) -> str:
    return getattr(target, "__qualname__", repr(target))
