"""Config sections in which a null means "not set"."""

import difflib
from collections.abc import Container, Mapping
from typing import Any

import pydantic

from jaxoptim.dialects.messages import KeyPath, error_at
from jaxoptim.dialects.schema import Section
from jaxoptim.dialects.unread_settings import warn_unread_settings


class NullableSection(Section):
    """A section whose keys may have any letter case. A null value counts as a missing key."""

    @pydantic.model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if not isinstance(data, Mapping):
            return data
        clean: dict[Any, Any] = {}
        for key, value in data.items():
            name = str(key).lower() if str(key).lower() in cls.model_fields else key
            if value is None and name in cls.model_fields:
                continue
            if name in clean:
                raise ValueError(f"has the key {name!r} twice. Keep one.")
            clean[name] = value
        return clean


class SharedSection(NullableSection):
    """A section that also has other keys, for example for the model or the data."""

    model_config = pydantic.ConfigDict(extra="allow")

    def refuse_misspellings(
        self, at: KeyPath, likeness: float = 0.8, but: Container[str] = ()
    ) -> None:
        """Raises for an unknown key that is similar to a field which the config does not set.

        It also warns about other keys that look like optimizer settings, except those in `but`.
        """
        absent = [name for name in type(self).model_fields if name not in self.model_fields_set]
        for key, value in (self.model_extra or {}).items():
            near = difflib.get_close_matches(str(key).lower(), absent, 1, likeness)
            if near and value is not None:
                raise error_at((*at, key), f"is an unknown key. Did you mean {near[0]!r}?")
        warn_unread_settings(self.model_extra, at, but)
