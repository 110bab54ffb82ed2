"""How long work reports its progress, without knowing who watches."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Progress(Protocol):
    def __call__(self, items: Iterable[Item], total: int | None, what: str) -> Iterable[Item]: ...


def silent(items: Iterable[Item], total: int | None, what: str) -> Iterable[Item]:
    return items
