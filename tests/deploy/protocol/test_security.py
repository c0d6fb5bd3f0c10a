"""Keys, the allow-list and the size limit, on real sockets."""

import shutil
import subprocess
import sys

import pytest
import zmq

from safe_agent_deploy import UserError
from safe_agent_deploy.protocol import keys, transport
from support.helpers import assert_user_error, run_command

ANY_PORT = "tcp://127.0.0.1:0"


@pytest.fixture
def key_directory(tmp_path):
    keys.generate_keys(tmp_path / "keys")
    return tmp_path / "keys"


def get_delivery_flags(router, *key_directories):
    """Return, for each client, whether its messages arrive. The last client's must arrive."""
    dealers = [
        transport.connect(transport.get_bound_endpoint(router), path) for path in key_directories
    ]
    sender_indices = []
    while sender_indices.count(len(dealers) - 1) < 20:
        assert dealers[-1].poll(10_000, zmq.POLLOUT)
        for index, dealer in enumerate(dealers):
            dealer.poll(2, zmq.POLLOUT)
            transport.try_send(dealer, bytes([index]))
        sender_indices += [frame[0] for _, frame in transport.receive_batch(router, 10)]
    for dealer in dealers:
        dealer.close()
    return [index in sender_indices for index in range(len(dealers))]


def test_only_allow_listed_clients_connect(key_directory, tmp_path):
    keys.generate_keys(tmp_path / "unauthorized")
    shutil.copy(key_directory / "server.key", tmp_path / "unauthorized")
    with transport.listen(ANY_PORT, key_directory) as router:
        added = keys.add_client(key_directory, "added")
        revoked = keys.add_client(key_directory, "revoked")
        (key_directory / "allowed" / "revoked.key").unlink()
        clients = None, tmp_path / "unauthorized", revoked, added, key_directory
        assert get_delivery_flags(router, *clients) == [False, False, False, True, True]


def test_allow_list_is_per_server(key_directory, tmp_path):
    keys.generate_keys(other := tmp_path / "other")
    shutil.copy(key_directory / "server.key", other)
    with transport.listen(ANY_PORT, key_directory) as router, transport.listen(ANY_PORT, other):
        assert get_delivery_flags(router, other, key_directory) == [False, True]


def test_server_without_authenticator_rejects_all(key_directory, monkeypatch):
    authenticator = keys._get_authenticator.__wrapped__(0)
    monkeypatch.setattr(keys, "_get_authenticator", lambda pid: authenticator)
    with transport.listen(ANY_PORT, key_directory) as router:
        authenticator.stop()
        with transport.connect(transport.get_bound_endpoint(router), key_directory) as dealer:
            dealer.poll(300, zmq.POLLOUT)
            transport.try_send(dealer, b"arm")
            assert not transport.receive_batch(router, 0.2)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda key_directory: (key_directory / "server.key_secret").unlink(), "is missing"),
        (lambda key_directory: (key_directory / "server.key_secret").chmod(0o644), "chmod 600"),
        (
            lambda key_directory: (key_directory / "server.key_secret").write_text("public-key"),
            "not a ZeroMQ",
        ),
        (lambda key_directory: shutil.rmtree(key_directory / "allowed"), "no client key"),
    ],
)
def test_invalid_keys_fail_closed(key_directory, corrupt, message):
    corrupt(key_directory)
    with pytest.raises(UserError, match=message):
        transport.listen(ANY_PORT, key_directory)


def test_keygen_never_overwrites_key(tmp_path):
    assert run_command("safe-node", "keygen", tmp_path).returncode == 0
    original_key = (tmp_path / "server.key_secret").read_bytes()
    assert_user_error(run_command("safe-node", "keygen", tmp_path), "not empty")
    for name in ("client", "../out"):
        with pytest.raises(UserError, match="client"):
            keys.add_client(tmp_path, name)
    assert (tmp_path / "server.key_secret").read_bytes() == original_key


def test_oversized_frame_is_dropped():
    with transport.listen(ANY_PORT, max_frame_bytes=1000) as router:
        for size in (1001, 1000):
            with transport.connect(transport.get_bound_endpoint(router)) as dealer:
                dealer.send(bytes(size))
                received = transport.receive_batch(router, 10 if size == 1000 else 0.2)
            assert [len(frame) for _, frame in received] == [1000] * (size == 1000)


def test_close_removes_only_own_ipc_file(tmp_path):
    path = tmp_path / "socket"
    transport.listen(f"ipc://{path}").close()
    assert not path.exists()
    with transport.listen(f"ipc://{path}"):
        path.rename(tmp_path / "moved")
        path.write_text("user data")
    assert path.read_text() == "user data"


NON_LOOPBACK_SCRIPT = """
import sys
from safe_agent_deploy import UserError
from safe_agent_deploy.protocol import transport
for attempt in (transport.listen, transport.connect):
    try:
        attempt("tcp://10.9.8.7:5555")
    except UserError as error:
        print("needs --keys" in str(error))
with transport.listen("tcp://0.0.0.0:5555", sys.argv[1]) as router:
    with transport.connect("tcp://10.9.8.7:5555", sys.argv[1]) as dealer:
        dealer.send(b"hello")
        print(router.poll(10_000) and router.recv_multipart()[1].decode())
"""


def test_non_loopback_address_requires_keys(key_directory):
    setup_script = 'ip link set lo up && ip address add 10.9.8.7/32 dev lo && exec "$@"'
    namespace_command = ["unshare", "--map-root-user", "--net", "sh", "-c", setup_script, "sh"]
    if not shutil.which("unshare") or subprocess.run([*namespace_command, "true"]).returncode:
        pytest.skip("cannot create a network namespace")
    command = [*namespace_command, sys.executable, "-c", NON_LOOPBACK_SCRIPT, key_directory]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.stdout.split() == ["True", "True", "hello"], result.stderr
