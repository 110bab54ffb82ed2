"""The one way to hear of what happens elsewhere: the owner offers `Observers`, others subscribe."""

import threading
from collections.abc import Callable
from typing import Generic, ParamSpec

Arguments = ParamSpec("Arguments")


class Observers(Generic[Arguments]):
    """They are called in the owner's thread, in the order in which they subscribed."""

    def __init__(self) -> None:
        # It is replaced and never changed, so a thread that notifies needs no lock.
        self._callbacks: tuple[Callable[Arguments, object], ...] = ()
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def notify(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        for callback in self._callbacks:
            callback(*arguments, **keywords)

    def subscribe(self, callback: Callable[Arguments, object]) -> Callable[[], None]:
        """Gives the call that ends the subscription. Make it, or the two keep each other alive."""

        def unsubscribe() -> None:
            with self._lock:
                self._callbacks = tuple(one for one in self._callbacks if one is not callback)

        with self._lock:
            self._callbacks += (callback,)
        return unsubscribe
