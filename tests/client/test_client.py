import pytest

import layerdiff_client
from layerdiff_client import (
    AuthenticationError,
    Client,
    ConfigurationError,
    LayerdiffError,
    NotFoundError,
    RefusedError,
    ServerError,
    UnreachableError,
)
from layerdiff_core.config.connection import Address, retry_after
from tests.support.mock_server import ClosedPort
from tests.support.synthetic import synthetic_frames


def test_every_public_name_is_the_client_or_an_error():
    for name in set(layerdiff_client.__all__) - {"Client"}:
        assert issubclass(getattr(layerdiff_client, name), LayerdiffError)


def test_each_failure_has_its_own_exception(shared_server, project):
    with Client() as client:
        with pytest.raises(NotFoundError, match="No run named"):
            client.run("missing")
        with pytest.raises(RefusedError):
            client.control("missing", enabeld=True)
    with Client(token="wrong") as client, pytest.raises(AuthenticationError):
        client.runs()
    with Client(f"{shared_server.url}/wrong") as client, pytest.raises(ServerError, match="prefix"):
        client.runs()
    with ClosedPort() as closed, Client(closed.url) as client, pytest.raises(UnreachableError):
        client.runs()


def test_frames_come_back_as_they_were_sent(shared_server, project):
    sent = list(synthetic_frames("run", project=project))
    shared_server.send(reversed(sent))
    with Client() as client:
        received = list(client.frames("run"))
    assert [frame.passes[0].rows.tobytes() for frame in received] == [
        frame.passes[0].rows.tobytes() for frame in sent
    ]


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("localhost:8470", "http://localhost:8470"),
        ("HTTPS://me:secret@LocalHost/team/api/v1/", "https://localhost/team"),
        ("http://[::1]:1/?token=secret", "http://[::1]:1"),
    ],
)
def test_addresses_lose_their_secrets(text, address):
    assert str(Address.parse(text)) == address


@pytest.mark.parametrize("text", ["ftp://localhost", "http://", "localhost:port", "a b", "[::1"])
def test_bad_addresses(text):
    with pytest.raises(ConfigurationError):
        Address.parse(text)


def test_retry_after_in_both_forms():
    assert [retry_after(text) for text in ("2", "-1", "nan", "soon", None)] == [2, 0, *[None] * 3]
    assert retry_after("Fri, 01 Jan 2100 00:00:00 GMT") > 1e8
