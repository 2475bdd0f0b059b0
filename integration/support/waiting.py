import trio


async def until(condition, timeout=20):
    """Poll a sync function until it returns something true, and return that."""
    with trio.fail_after(timeout):
        while not (value := condition()):
            await trio.sleep(0.005)
    return value
