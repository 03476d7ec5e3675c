"""Threads that work ahead of their consumer by a bounded amount."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


def map_in_order(
    function: Callable[[_Item], _Result],
    items: Iterable[_Item],
    workers: int,
    new_pool: Callable[[int], Executor] = ThreadPoolExecutor,
) -> Iterator[_Result]:
    """Apply the function on several threads, and yield the results in the order of the items.

    Unlike `Executor.map`, it takes only a few items ahead, so a dataset larger than memory can stream through.
    """
    pool = new_pool(workers)
    pending: deque[Future[_Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 2 * workers + 1:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
