import pytest

from asyncluster._wire import handshake

JOB = "ab" * 16


def begin(caller_token="secret", server_token="secret", asked=JOB, served=JOB):
    """Run up to the caller's proof. Returns both sides, and what the caller has sent."""
    caller, server = handshake.as_caller(caller_token, asked), handshake.as_server(server_token, served)
    hello, _ = next(caller)
    assert handshake.read_route(hello[: handshake.ROUTE.size]) == asked
    next(server)
    challenge, _ = server.send(hello[handshake.ROUTE.size :])
    return caller, server, hello, caller.send(challenge)[0]


def test_both_ends_agree_on_a_name_and_the_token_never_travels():
    caller, server, hello, proof = begin()
    result, _ = server.send(proof)
    with pytest.raises(StopIteration) as caller_end:
        caller.send(result)
    with pytest.raises(StopIteration) as server_end:
        server.send(b"")
    assert caller_end.value.value == server_end.value.value
    assert b"secret" not in hello + proof + result


@pytest.mark.parametrize("difference", [{"caller_token": "other"}, {"served": "cd" * 16}, {"served": None}])
def test_a_proof_holds_for_one_token_and_one_job(difference):
    caller, server, _, proof = begin(**difference)
    with pytest.raises(handshake.Refusal) as refusal:
        server.send(proof)
    with pytest.raises(handshake.Rejected, match=f"verdict {handshake.WRONG_TOKEN}"):
        caller.send(refusal.value.reply)


def test_a_recorded_proof_cannot_be_replayed():
    _, _, hello, proof = begin()
    server = handshake.as_server("secret", JOB)
    next(server)
    server.send(hello[handshake.ROUTE.size :])
    with pytest.raises(handshake.Refusal):
        server.send(proof)


def test_a_server_cannot_pass_by_reflecting_the_callers_proof():
    caller, _, _, proof = begin()
    with pytest.raises(handshake.Rejected, match=f"verdict {handshake.WRONG_TOKEN}"):
        caller.send(handshake.RESULT.pack(handshake.ACCEPTED, proof))


def test_another_protocol_version_is_refused_naming_both(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(handshake.Refusal) as refusal:
        route = handshake.make_route(None)
        patch.setattr(handshake, "PROTOCOL_VERSION", 7)
        handshake.read_route(route)
    caller = handshake.as_caller("secret", None)
    next(caller)
    with pytest.raises(handshake.Rejected) as rejection:
        caller.send(refusal.value.reply)
    assert (rejection.value.verdict, rejection.value.version) == (handshake.WRONG_VERSION, 7)
