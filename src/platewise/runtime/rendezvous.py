"""Wait until every process of a cluster is there, before JAX's runtime takes over the port.

That runtime ends the whole process, with no exception, if its port is taken or a peer is late.
So each peer first sends process 0 a line with its place, and is answered once all have done so.
"""

import contextlib
import ipaddress
import re
import selectors
import socket
import time
import urllib.parse
from typing import NamedTuple

from platewise.errors import ClusterError, ModelError

_PLACE = re.compile(rb"platewise (\d{1,9}) of (\d{1,9})\n")
_READY, _FAILED = b"platewise ready\n", b"platewise failed: "
_MAX_LINE = 1024
_RETRY_SECONDS = 0.2


class Address(NamedTuple):
    """A host's name or IP address, and a port."""

    host: str
    port: int

    @staticmethod
    def parse(text: object) -> Address:
        with contextlib.suppress(ValueError):
            parts = urllib.parse.urlsplit(f"//{text}")
            if parts.hostname and parts.port and parts.netloc == text:
                return Address(parts.hostname, parts.port)
        raise ModelError(f"The coordinator must be written host:port, not {text!r}.")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def wait_for_peers(coordinator: Address, processes: int, timeout: float) -> Address:
    """Do process 0's part. Return the address that it listened at, which is now free."""
    said: dict[socket.socket, bytes] = {}
    problem = "Process 0 has stopped."
    try:
        family, own = _listening_address(coordinator)
        with socket.create_server(own, family=family, backlog=processes) as server:
            places = _admit(server, said, processes, timeout)
        ids = {process_id for process_id, _ in places}
        if len(ids) < len(places) or any(count != processes for _, count in places):
            problem = "Give every process the same number of processes, and an id of its own."
        elif missing := [each for each in range(1, processes) if each not in ids]:
            problem = (
                f"After {timeout:g} seconds the cluster at {coordinator} lacks {len(missing)} of "
                f"its {processes} processes, such as process {missing[0]}. "
                + _advice(coordinator, own)
            )
        else:
            problem = None
            return own
        raise ClusterError(problem)
    except (OSError, UnicodeError) as error:
        raise ClusterError(
            f"Process 0 cannot listen at {coordinator}: {error}. The host must be this machine, "
            "and the port must be free."
        ) from error
    finally:
        for peer in said:
            with peer, contextlib.suppress(OSError):
                peer.sendall(_READY if problem is None else _FAILED + f"{problem}\n".encode())


def wait_for_leader(coordinator: Address, processes: int, process_id: int, timeout: float) -> None:
    """Do the part of any other process."""
    deadline, cause = time.monotonic() + timeout, "timed out"
    while (left := deadline - time.monotonic()) > 0:
        try:
            with socket.create_connection(coordinator, left) as leader:
                leader.sendall(f"platewise {process_id} of {processes}\n".encode())
                with leader.makefile("rb") as lines:
                    answer = lines.readline(_MAX_LINE)
        except (OSError, UnicodeError) as error:
            answer, cause = b"", str(error)
        if answer == _READY:
            return
        if answer.startswith(_FAILED):
            raise ClusterError(answer.removeprefix(_FAILED).decode(errors="replace").strip())
        cause = "another program has that port" if answer else cause
        time.sleep(_RETRY_SECONDS)
    raise ClusterError(
        f"The cluster at {coordinator} was not complete within {timeout:g} seconds ({cause}). "
        "Check that every process was started, and can reach process 0 there."
    )


def _listening_address(coordinator: Address) -> tuple[socket.AddressFamily, Address]:
    """Many machines list their own name under loopback too, where no other can reach them."""
    found = socket.getaddrinfo(*coordinator, type=socket.SOCK_STREAM)
    own = [(family, Address(str(at[0]), coordinator.port)) for family, *_, at in found]
    return min(own, key=lambda each: (_is_loopback(each[1]), each[0] != socket.AF_INET))


def _is_loopback(address: Address) -> bool:
    return ipaddress.ip_address(address.host).is_loopback


def _advice(coordinator: Address, own: Address) -> str:
    if not _is_loopback(own) or coordinator.host in (own.host, "localhost"):
        return "Check that every process was started, and can reach that address."
    return (
        f"On process 0's machine {coordinator.host!r} means only the loopback address {own.host}, "
        "which no other machine can reach. Give that name its network address in /etc/hosts."
    )


def _admit(
    server: socket.socket, said: dict[socket.socket, bytes], processes: int, timeout: float
) -> list[tuple[int, int]]:
    """Return the id and the count that each waiting peer gave, once there are enough or time is up.

    `said` gets the open connections. One that gives no place, as a port scanner's, is ignored.
    """
    deadline, places = time.monotonic() + timeout, []
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ, server)
        while len(places) < processes - 1 and (left := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(left):
                if (connection := key.data) is server:
                    said[peer := server.accept()[0]] = b""
                    selector.register(peer, selectors.EVENT_READ, peer)
                elif (more := _received(connection)) and len(said[connection]) < _MAX_LINE:
                    said[connection] += more
                else:
                    selector.unregister(connection)
                    connection.close()
                    del said[connection]
            matches = filter(None, map(_PLACE.fullmatch, said.values()))
            places = [(int(each[1]), int(each[2])) for each in matches]
    return places


def _received(connection: socket.socket) -> bytes:
    """Return nothing if the other end has gone."""
    with contextlib.suppress(OSError):
        return connection.recv(_MAX_LINE)
    return b""
