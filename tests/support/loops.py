"""Event loops that stay open from one test to the next. Use them for anything with grpc.aio.

grpc.aio has one completion queue a process. A call that is cancelled as a test ends completes a
moment later, and if its loop has closed by then, the error is raised on the next test's loop.
"""

import asyncio
import atexit
import functools

import uvloop


@functools.cache
def lasting(new_loop, /):
    loop = new_loop()
    atexit.register(loop.close)
    return loop


def run(test, new_loop=asyncio.new_event_loop, seconds=60):
    """Like asyncio.run, but with a time limit, and any stray exception fails it."""

    async def limited():
        async with asyncio.timeout(seconds):
            return await test

    loop, strays = lasting(new_loop), []
    loop.set_exception_handler(lambda _, context: strays.append(context))
    try:
        result = loop.run_until_complete(limited())
    finally:
        loop.run_until_complete(_cancel_other_tasks())
        loop.set_exception_handler(None)
    assert not strays, repr(strays)  # pytest would shorten the list itself
    return result


def on_loop(test):
    """Runs an async test on the kind of loop that the router uses."""

    @functools.wraps(test)
    def blocking(*args, **kwargs):
        run(test(*args, **kwargs), uvloop.new_event_loop)

    return blocking


async def _cancel_other_tasks():
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
