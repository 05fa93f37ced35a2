"""Validation of `Stage` subclasses."""

import pytest


def test_async_poll_is_rejected():
    from aiopipe.extend import Stage

    with pytest.raises(TypeError, match="poll must not be async"):

        class CustomStage(Stage):
            async def poll(self):
                yield 1


def test_stage_may_not_shadow_reserved_names():
    from aiopipe.extend import Stage, saved

    with pytest.raises(TypeError, match=r"must not define \['_close_now', 'ready'\]"):

        class CustomStage(Stage):
            ready = saved(0)

            def _close_now(self): ...
