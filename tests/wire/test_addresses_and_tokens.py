import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncluster import AuthenticationError
from asyncluster._wire import tokens
from asyncluster._wire.addresses import parse_address


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("node1:8011", "node1:8011"),
        ("tcp://node1:8011", "node1:8011"),
        ("TCP://node1:8011/", "node1:8011"),
        ("  node1 : 8011 \r\n", "node1:8011"),
        ("\ufeffnode1:8011\n", "node1:8011"),
        ('"node1:8011"', "node1:8011"),
        ("node1", "node1:8010"),
        (":9", "127.0.0.1:9"),
        ("[::1]:9", "[::1]:9"),
        ("tcp://[fe80::1%eth0]:9", "[fe80::1%eth0]:9"),
        ("::1", "[::1]:8010"),
    ],
)
def test_addresses_as_people_type_them(text, expected):
    assert str(parse_address(text)) == expected


@pytest.mark.parametrize(
    "text", ["", "8010", "a:b", "a:70000", "http://a:1", "a b:1", "[x]:1", "a:1:2", "a:-1"]
)
def test_what_is_no_address_says_how_to_write_one(text):
    with pytest.raises(ValueError, match="write HOST:PORT"):
        parse_address(text)


@pytest.mark.parametrize(
    "saved",
    [b"abc", b"abc\n", b" abc \r\n\r\n", b"\xef\xbb\xbfabc\r\n", "abc\r\n".encode("utf-16"), b"'abc'\n"],
)
def test_tokens_as_people_save_them(tmp_path, saved):
    (tmp_path / "token").write_bytes(saved)
    assert tokens.read_token(tmp_path / "token") == "abc"


@pytest.mark.parametrize(
    "saved", [b"", b"\n", b"one\ntwo\n", b"\x80\x81", b"x" * 5000], ids=lambda b: b[:4].hex()
)
def test_a_file_without_a_token_is_named(tmp_path, saved):
    (tmp_path / "wrong").write_bytes(saved)
    with pytest.raises(AuthenticationError, match="wrong does not hold a token"):
        tokens.read_token(tmp_path / "wrong")


def test_the_first_use_makes_one_private_token_however_many_race(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    with ThreadPoolExecutor(8) as pool:
        (token,) = set(pool.map(tokens.find_token, [None] * 8))
    assert len(token) == 64
    assert stat.S_IMODE(tokens.default_token_path().stat().st_mode) == 0o600
    monkeypatch.setenv("ASYNCLUSTER_TOKEN", "from the variable\r\n")
    assert tokens.find_token() == "from the variable"
    assert tokens.find_token(" given\n") == "given"
