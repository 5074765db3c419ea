"""A thread that was opened with `connection=`."""

from __future__ import annotations

from dataclasses import fields
from typing import Any, cast

from flowfn._api.operations import Operations
from flowfn._lowlevel import Host, stop_if_only_replaying
from flowfn._model.errors import UsageError
from flowfn._model.structs import struct
from flowfn._model.typevars import T
from flowfn._savers.saver import Transaction
from flowfn._transactions import joining


@struct(kw_only=True)
class _Joining(Operations):
    """Operations whose writes are part of the caller's transaction."""

    connection: Any

    async def write(self, host: Host, transaction: Transaction[T]) -> T:
        stop_if_only_replaying()
        saver, thread = self.checkpointer._saver, self.address.thread
        return await joining.write(host, self.connection, saver, thread, transaction)


class _Joined:
    """Offers only the operations that are one write. Others would wait for the caller's commit."""

    def __init__(self, operations: _Joining) -> None:
        self.address, self.enqueue = operations.address, operations.enqueue
        self.send, self.answer = operations.send, operations.answer

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(
            f"Thread {self.address.thread!r} was opened with connection=, so it can only "
            "enqueue(), send() and answer(). For anything else, open it without that option."
        )


def joined(operations: Operations, connection: object) -> Operations:
    joining.check_connection(connection)
    same = {field.name: getattr(operations, field.name) for field in fields(Operations)}
    return cast(Operations, _Joined(_Joining(connection=connection, **same)))
