import pytest
from documented import is_listed

from asyncluster._wire import message_codec, messages
from asyncluster._wire.causes import Code, Kind, because
from asyncluster._wire.frames import Parser


@pytest.mark.parametrize("text", ["{0}", "caf\udce9"])
def test_a_cause_travels_and_its_details_stay_text(text):
    cause = because(Code.EXITED, "exited").then(Code.WITH_OUTPUT, text).then(Code.NO_RESTARTS_LEFT, 2)
    Parser().feed(message_codec.encode_message(messages.Ended("id", cause)), frames := [])
    arrived = message_codec.decode_message(frames[0][0])[0].cause
    assert str(arrived) == f"exited, and has used up its max_restarts=2\nIts last output:\n{text}"
    assert arrived.kind is Kind.CRASHED and arrived.is_failure


def test_the_docs_list_every_cause():
    """The sentences of the first two are made elsewhere, and the others only add to a cause."""
    unlisted = {code for code in Code if not is_listed(code.sentence)}
    assert unlisted == {
        Code.EXITED,
        Code.RUN_FAILED,
        Code.XPARL_FAILURE,
        Code.WITH_OUTPUT,
        Code.TOO_SLOW,
        Code.EXIT_FAILED,
    }


def test_what_an_actor_printed_does_not_decide_whether_it_failed():
    assert not because(Code.STOPPED).then(Code.WITH_OUTPUT, "failed on the way out").is_failure
    assert because(Code.STOPPED).then(Code.EXIT_FAILED, "").is_failure
    assert because(Code.XPARL_FAILURE, "was stopped").is_failure
