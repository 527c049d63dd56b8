"""The base of objects whose checks stay true because they cannot be changed."""

import sys
from typing import NoReturn, Self


class Frozen:
    __slots__ = ("__weakref__",)

    @classmethod
    def _holding(cls, **fields: object) -> Self:
        if "jax" in sys.modules:
            import segred._frameworks.jax_trees  # noqa: F401  (it makes these classes pytrees)
        frozen = object.__new__(cls)
        for name, value in fields.items():
            object.__setattr__(frozen, name, value)
        return frozen

    def __copy__(self) -> Self:
        return self

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"a {type(self).__name__} cannot be changed")

    __delattr__ = __setattr__
