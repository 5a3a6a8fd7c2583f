import asyncio
import functools

import uvloop

from shoal_router.request import Request


def on_loop(test):
    """Runs an async test on the loop that the router uses, and fails it on any stray exception."""

    async def main(*args, **kwargs):
        strays = []
        asyncio.get_running_loop().set_exception_handler(lambda _, context: strays.append(context))
        async with asyncio.timeout(60):
            await test(*args, **kwargs)
        assert not strays

    @functools.wraps(test)
    def run(*args, **kwargs):
        uvloop.run(main(*args, **kwargs))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def prepare(engine, prompt="hello", **fields):
    return await engine.prepare(Request(id="test", prompt=prompt, **{"max_new_tokens": 8} | fields))


async def begin(engine, prompt="hello", **fields):
    [generation] = engine.admit(await prepare(engine, prompt, **fields))
    return generation


async def generate(engine, prompt="hello", **fields):
    return await (await begin(engine, prompt, **fields)).collect()


def ids_of(events):
    return [event.token.id for event in events]


def text_of(events):
    return "".join(event.text for event in events)


def metric(engine, series):
    """The value of a series, spelt as /metrics spells it."""
    lines = engine.metrics.render().decode().splitlines()
    [value] = [line.rpartition(" ")[2] for line in lines if line.startswith(series + " ")]
    return float(value)
