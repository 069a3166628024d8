"""Decoding what a later release wrote. A value of an enum or a Literal that is unknown here gets a known stand-in.

So it costs only its own field, and a message that is passed on holds only values that earlier releases can read.
"""

from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")
# For each field that has no default to stand in: the value that claims the least.
STAND_INS = {
    ("Finding", "kind"): "abort",  # It ends the job, and neither pages anybody nor overrides `observe`.
    ("RollCall", "purpose"): "status",
    ("Check", "level"): "note",
    ("Reading", "state"): "unsupported",
    ("Fault", "part"): "gpu",
    ("Fault", "severity"): "warning",
    ("CollectorState", "state"): "absent",
    ("RasProblem", "kind"): "error",
}


def decode(codec: ModuleType, data: bytes, kind: type[T]) -> T:
    """Decode with `msgspec.json` or `msgspec.msgpack`. Raises what they do for any other fault."""
    try:
        decoded: T = codec.decode(data, type=kind)
    except msgspec.ValidationError:
        decoded = codec.decode(codec.encode(_known(codec.decode(data), _type_info(kind))), type=kind)  # type: ignore[arg-type]
    return decoded


@lru_cache(maxsize=64)
def _type_info(kind: Any) -> inspect.Type:
    return inspect.type_info(kind)


def _known(value: Any, kind: inspect.Type) -> Any:
    """Return the plain value with its unknown parts replaced. Whatever has the wrong shape is left to be refused."""
    if not isinstance(value, (list, dict)):
        return value
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            value = _known(value, member)
    elif isinstance(kind, inspect.StructType):
        return _known_struct(value, kind)
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {key: _known(item, kind.value_type) for key, item in value.items()}
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        return [_known(item, kind.item_type) for item in value]
    elif isinstance(kind, inspect.TupleType) and isinstance(value, list) and len(value) == len(kind.item_types):
        return list(map(_known, value, kind.item_types))
    return value


def _known_struct(value: Any, struct: inspect.StructType) -> Any:
    if isinstance(value, list) and struct.array_like:
        known = [_known_field(item, struct, field) for item, field in zip(value, struct.fields, strict=False)]
        return known + value[len(known) :]
    if isinstance(value, list) or struct.array_like or value.get(struct.tag_field) != struct.tag:
        return value
    present = [field for field in struct.fields if field.encode_name in value]
    fields = value | {field.encode_name: _known_field(value[field.encode_name], struct, field) for field in present}
    if struct.cls.__name__ == "Finding" and fields.get("kind") != value.get("kind"):
        fields.setdefault("new_kind", value["kind"][:32])
    return fields


def choices_of(kind: inspect.Type) -> list[Any]:
    """Return the values of an enum or a Literal, optional or not, and for any other type none."""
    if isinstance(kind, inspect.UnionType):
        return [choice for member in kind.types for choice in choices_of(member)]
    if isinstance(kind, inspect.EnumType):
        return [member.value for member in kind.cls]
    return list(kind.values) if isinstance(kind, inspect.LiteralType) else []


def _known_field(value: Any, struct: inspect.StructType, field: inspect.Field) -> Any:
    choices, place = choices_of(field.type), (struct.cls.__name__, field.name)
    if not choices or type(value) is not type(choices[0]) or value in choices:
        return _known(value, field.type)
    if place == ("Finding", "cause"):  # The lowest wins, so with a lower one all nodes settle on the same verdict.
        return max((choice for choice in choices if choice < value), default=min(choices))
    if field.default is msgspec.NODEFAULT:
        return STAND_INS.get(place, value)
    return field.default.value if isinstance(field.default, Enum) else field.default
