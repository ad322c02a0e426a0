import asyncio
import contextlib

import pytest

from asyncluster import NotConnectedError
from asyncluster._runtime import forks
from asyncluster._wire import messages as m
from asyncluster._wire.peer import Peer


@contextlib.contextmanager
def pair(on_message, on_lost=None):
    ours, theirs = forks.socket_pair()
    with contextlib.closing(Peer(ours)) as asker, contextlib.closing(Peer(theirs, on_message, on_lost)):
        yield asker


async def test_answers_find_their_askers_in_any_order_and_on_any_loop():
    async def ask(text):
        return (await asker.ask(m.CodeQuery(text), m.Bundle)).data

    questions = asyncio.Queue()
    with pair(questions.put_nowait) as asker:
        given_up, *asking = [asyncio.create_task(ask(text)) for text in "abc"]
        asking.append(asyncio.create_task(asyncio.to_thread(asyncio.run, ask("d"))))
        received = [await questions.get() for _ in range(4)]
        given_up.cancel()
        for each in reversed(received):
            each.answer(m.Bundle(each.message.digest.encode()))
        assert await asyncio.gather(*asking) == [b"b", b"c", b"d"] and not asker.expected


async def test_an_exception_in_a_handler_closes_the_connection(logged_errors):
    def handle(received):
        handled.append(received.message.digest)
        raise KeyError("a bug")

    handled, goodbyes = [], []
    with pair(handle, goodbyes.append) as asker:
        asker.send_soon(m.CodeOffer("first"))
        with pytest.raises(NotConnectedError):
            await asker.ask(m.CodeQuery("second"), m.Bundle)
    assert handled == ["first"] and "KeyError" in goodbyes[0].reason and "a bug" in logged_errors.pop()


async def test_an_answer_of_the_wrong_kind_closes_the_connection():
    with pair(lambda received: received.answer(m.Accepted())) as asker:
        with pytest.raises(NotConnectedError, match="answered with Accepted"):
            await asker.ask(m.CodeQuery(""), m.Bundle)
