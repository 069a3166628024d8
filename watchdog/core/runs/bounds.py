"""The ranges of a record's numbers. A stored record with a number outside them is damaged, and is not read."""

from typing import Annotated

from msgspec import Meta

Duration = Annotated[float, Meta(ge=-1, le=1e9)]  # Rounding may leave a little less than 0.
Timeout = Annotated[float, Meta(ge=0)]
UnixTime = Annotated[float, Meta(ge=0, le=1e11)]
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Integer = Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)]
