"""Prints a part of meshdog's interface as JSON: `python describe_interface.py TREE TOPIC < arguments.json`.

TREE is the folder with the code to inspect: today's, or the last release's. It runs as a child process, because one
process cannot import both. It names none of meshdog's private modules or classes, so that they can be renamed freely.
"""

import ast
import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import sys
import types
import typing
from pathlib import Path

import click
import msgspec
from msgspec import inspect as type_inspect

TREE = Path(sys.argv[1])


def commands():
    """Return each command's arguments, by position, and its options, by flag."""
    entry_point = re.search(r'^meshdog = "(.+)"', (TREE / "pyproject.toml").read_text(), re.MULTILINE)[1]
    main = pkgutil.resolve_name(entry_point)
    return {name: _parameters(command) for name, command in {"meshdog": main, **main.commands}.items()}


def _parameters(command):
    found = {"arguments": [], "options": {}}
    for parameter in command.params:
        info = parameter.to_info_dict()
        shape = {key: info.get(key) for key in ("required", "nargs", "multiple", "is_flag", "default")}
        shape["choices"] = dict.fromkeys(info["type"].get("choices", ()))
        if isinstance(parameter, click.Argument):
            found["arguments"].append(shape)
        else:
            found["options"] |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], shape)
    return found


def calls(modules):
    """Return the parameters of the modules' public functions, and of their public classes' methods."""
    for framework in ("lightning", "lightning.pytorch", "transformers"):  # Optional, and slow to import.
        sys.modules[framework] = types.SimpleNamespace(Callback=object, Trainer=object, TrainerCallback=object)
    found = {}
    for module in map(importlib.import_module, modules):
        defined = [name for name, value in vars(module).items() if getattr(value, "__module__", "") == module.__name__]
        for name in getattr(module, "__all__", [name for name in defined if not name.startswith("_")]):
            value = getattr(module, name)
            found[f"{module.__name__}.{name}"] = _signature(value)
            for method, function in inspect.getmembers(value, inspect.isfunction) if inspect.isclass(value) else ():
                if not method.startswith("_") or method.endswith("__"):
                    found[f"{module.__name__}.{name}.{method}"] = _signature(function)
    return found


def _signature(function):
    found = {}
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            found[parameter.kind.name] = {"default": "empty"}  # Callers never use the name of *args or **kwargs.
        else:
            by_keyword_only = parameter.kind is parameter.KEYWORD_ONLY
            found[parameter.name] = {"kind": parameter.kind.name, "position": None if by_keyword_only else position}
            if parameter.default is not parameter.empty:
                found[parameter.name]["default"] = repr(parameter.default)
    return found


def variables():
    """Return the MESHDOG_ variables that the code names in a string of their own."""
    nodes = (node for path in TREE.glob("watchdog/**/*.py") for node in ast.walk(ast.parse(path.read_text())))
    strings = {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    return sorted(string for string in strings if re.fullmatch(r"MESHDOG_[A-Z_]*[A-Z]", string))


def keys_of(table):
    """Return the keys of the dict `table`, which is given as module:name."""
    return list(pkgutil.resolve_name(table))


def settings(loader, environments):
    """Load the settings from each environment. Return their values without their attribute names, or the error."""
    load, results = pkgutil.resolve_name(loader), []
    for environment in environments:
        try:
            results.append({"values": list(_values(load({}, environment)))})
        except Exception as error:
            results.append({"error": str(error)})
    return results


def _values(value):
    if dataclasses.is_dataclass(value):
        value = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, msgspec.Struct):
        value = msgspec.structs.astuple(value)
    if isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _values(item)
    else:
        yield repr(float(value) if type(value) is int else value)


def message_types():
    """Return the encoded shape of every Struct, and of every union of Structs that a module names."""
    found = {}
    for path in sorted(TREE.glob("watchdog/**/*.py")):
        parts = path.relative_to(TREE).with_suffix("").parts
        if {"__init__", "__main__", "boot", "cli", "hook", "integrations"}.isdisjoint(parts):
            module = importlib.import_module(".".join(parts))
            for name, value in vars(module).items():
                is_union = isinstance(value, types.UnionType) and all(map(_is_struct, typing.get_args(value)))
                if is_union or (_is_struct(value) and value.__module__ == module.__name__):
                    found[f"{module.__name__}:{name}"] = _shape(type_inspect.type_info(value))
    return found


def _is_struct(value):
    return isinstance(value, type(msgspec.Struct))


def _shape(info):
    if isinstance(info, type_inspect.Metadata):
        return _shape(info.type)
    if isinstance(info, type_inspect.StructType):
        return {
            "type": "array struct" if info.array_like else "struct",
            "tag": [info.tag_field, info.tag],
            "fields": [_field(field) for field in info.fields],
        }
    if isinstance(info, type_inspect.NamedTupleType):
        return {"type": "array struct", "tag": [None, None], "fields": [_field(field) for field in info.fields]}
    if isinstance(info, type_inspect.UnionType):
        return {"type": "union", "members": [_shape(member) for member in info.types]}
    if isinstance(info, type_inspect.EnumType):
        names = {member.name: member.value for member in info.cls}
        return {"type": "choice", "values": list(names.values()), "names": names}
    if isinstance(info, type_inspect.LiteralType):
        return {"type": "choice", "values": list(info.values), "names": {}}
    bounds = {name: getattr(info, name, None) for name in ("ge", "gt", "min_length", "le", "lt", "max_length")}
    if isinstance(info, type_inspect.CollectionType):
        return {"type": "list", "items": [_shape(info.item_type)], "bounds": bounds}
    if isinstance(info, type_inspect.TupleType):
        return {"type": f"tuple of {len(info.item_types)}", "items": list(map(_shape, info.item_types)), "bounds": {}}
    if isinstance(info, type_inspect.DictType):
        return {"type": "dict", "items": [_shape(info.key_type), _shape(info.value_type)], "bounds": bounds}
    assert not hasattr(info, "fields"), f"add a case for {info}"
    return {"type": type(info).__name__, "items": [], "bounds": bounds}


def _field(field):
    default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
    # A Struct's own fields are compared anyway, and it may gain new ones.
    comparable = not field.required and not isinstance(default, msgspec.Struct)
    return {
        "key": field.encode_name,
        "required": field.required,
        "default": msgspec.to_builtins(default) if comparable else None,
        "shape": _shape(field.type),
    }


sys.path.insert(0, str(TREE))
result = globals()[sys.argv[2]](**json.load(sys.stdin))
for name, module in list(sys.modules.items()):
    if name.partition(".")[0] in ("watchdog", "collectors"):
        assert Path(module.__file__).is_relative_to(TREE), f"{module} was imported from outside {TREE}"
json.dump(result, sys.stdout, default=repr)
