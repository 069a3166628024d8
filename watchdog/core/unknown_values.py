"""Decodes data from a later release, replacing each unknown value of an enum or a Literal with a known stand-in.

So only that one field is lost, and a forwarded message holds only values that earlier releases can read.
"""

from enum import Enum
from functools import lru_cache
from types import ModuleType
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

T = TypeVar("T")
# A field's default is its stand-in. These fields have no default, so each gets its most harmless value.
STAND_INS = {
    ("Finding", "kind"): "abort",  # It ends the job, but sends no critical alert and does not override `observe`.
    ("RollCall", "purpose"): "status",
    ("Check", "level"): "note",
    ("GpuReading", "state"): "unsupported",
    ("Fault", "part"): "gpu",
    ("Fault", "severity"): "warning",
    ("CollectorState", "state"): "absent",
    ("RasProblem", "kind"): "error",
}
_type_info = lru_cache(maxsize=64)(inspect.type_info)


@lru_cache(maxsize=128)
def _decoder(codec: ModuleType, kind: object) -> Any:
    """Return a decoder. Building one for a union of many types takes longer than decoding a message."""
    return codec.Decoder(kind)


def decode(codec: ModuleType, data: bytes, kind: type[T]) -> T:
    """Decode with `msgspec.json` or `msgspec.msgpack`, replacing unknown values. Any other error is raised as usual."""
    try:
        decoded: T = _decoder(codec, kind).decode(data)  # type: ignore[arg-type]
    except msgspec.ValidationError:
        decoded = codec.decode(codec.encode(_replace(codec.decode(data), _type_info(kind))), type=kind)  # type: ignore[arg-type]
    return decoded


def _replace(value: Any, kind: inspect.Type) -> Any:
    """Return untyped data with its unknown values replaced. Data of the wrong shape is left for msgspec to reject."""
    if not isinstance(value, (list, dict)):
        return value
    if isinstance(kind, inspect.UnionType):
        for member in kind.types:
            value = _replace(value, member)
    elif isinstance(kind, inspect.StructType):
        return _replace_in_struct(value, kind)
    elif isinstance(kind, inspect.DictType) and isinstance(value, dict):
        return {key: _replace(item, kind.value_type) for key, item in value.items()}
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        return [_replace(item, kind.item_type) for item in value]
    elif isinstance(kind, inspect.TupleType) and isinstance(value, list) and len(value) == len(kind.item_types):
        return list(map(_replace, value, kind.item_types))
    return value


def _replace_in_struct(value: Any, struct: inspect.StructType) -> Any:
    if isinstance(value, list) and struct.array_like:
        known = [_replace_in_field(item, struct, field) for item, field in zip(value, struct.fields, strict=False)]
        return known + value[len(known) :]
    if isinstance(value, list) or struct.array_like or value.get(struct.tag_field) != struct.tag:
        return value
    present = {field.encode_name: field for field in struct.fields if field.encode_name in value}
    fields = value | {key: _replace_in_field(value[key], struct, field) for key, field in present.items()}
    if struct.cls.__name__ == "Finding" and fields.get("kind") != value.get("kind"):
        fields.setdefault("new_kind", value["kind"][:32])
    return fields


def choices_of(kind: inspect.Type) -> list[Any]:
    """Return the allowed values of an enum or a Literal, even if it is optional. Any other type has none."""
    if isinstance(kind, inspect.UnionType):
        return [choice for member in kind.types for choice in choices_of(member)]
    if isinstance(kind, inspect.EnumType):
        return [member.value for member in kind.cls]
    return list(kind.values) if isinstance(kind, inspect.LiteralType) else []


def _replace_in_field(value: Any, struct: inspect.StructType, field: inspect.Field) -> Any:
    choices, place = choices_of(field.type), (struct.cls.__name__, field.name)
    if not choices or type(value) is not type(choices[0]) or value in choices:
        return _replace(value, field.type)
    # The lowest cause wins. Take the next lower known one, so that all nodes settle on the same verdict.
    if place == ("Finding", "cause"):
        return max((choice for choice in choices if choice < value), default=min(choices))
    if field.default is msgspec.NODEFAULT:
        return STAND_INS.get(place, value)
    return field.default.value if isinstance(field.default, Enum) else field.default
