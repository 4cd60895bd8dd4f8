"""An FTP and an SFTP server on loopback. Each serves one folder, and can hang up on its clients."""

import asyncio
import threading
from contextlib import contextmanager
from functools import partial

import pytest

USER, PASSWORD = "me", "sesame"


@contextmanager
def ftp(folder):
    """Yields the port, and what hangs up."""
    pytest.importorskip("pyftpdlib")
    from pyftpdlib import authorizers, handlers, ioloop, servers

    users, hanging_up, stopping = authorizers.DummyAuthorizer(), threading.Semaphore(0), threading.Event()
    users.add_user(USER, PASSWORD, str(folder), perm="elradfmw")
    handler = type("Handler", (handlers.FTPHandler,), {"authorizer": users})
    server, has_hung_up = servers.FTPServer(("127.0.0.1", 0), handler, ioloop.IOLoop()), threading.Semaphore(0)

    def serve():
        while not stopping.is_set():
            server.ioloop.loop(0.01, blocking=False)
            if hanging_up.acquire(blocking=False):
                for client in [item for item in server.ioloop.socket_map.values() if isinstance(item, handler)]:
                    client.handle_timeout()
                has_hung_up.release()
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield server.address[1], lambda: (hanging_up.release(), has_hung_up.acquire())
    finally:
        stopping.set()
        thread.join()


@contextmanager
def sftp(folder):
    asyncssh, clients, loop = pytest.importorskip("asyncssh"), [], asyncio.new_event_loop()

    class Doorkeeper(asyncssh.SSHServer):
        def connection_made(self, connection):
            clients.append(connection)

        def password_auth_supported(self):
            return True

        def validate_password(self, user, password):
            return (user, password) == (USER, PASSWORD)

    async def listen():
        keys = [asyncssh.generate_private_key("ssh-ed25519")]
        files = partial(asyncssh.SFTPServer, chroot=bytes(folder))
        return await asyncssh.create_server(Doorkeeper, "127.0.0.1", 0, server_host_keys=keys, sftp_factory=files)

    async def hang_up():
        while clients:
            (client := clients.pop()).close()
            await client.wait_closed()

    def run(coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    (thread := threading.Thread(target=loop.run_forever)).start()
    server = run(listen())
    try:
        yield server.get_port(), lambda: run(hang_up())
    finally:
        run(hang_up())
        loop.call_soon_threadsafe(server.close)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
