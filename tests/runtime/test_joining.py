"""A cluster that cannot form is a `ClusterError` in every process, before JAX's runtime starts."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

import platewise as pw
from platewise.runtime import rendezvous


@pytest.fixture(autouse=True)
def started(monkeypatch):
    """The options with which each process would start the runtime."""
    calls = []
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: False)
    monkeypatch.setattr("jax.distributed.initialize", lambda *x, **by: calls.append((*x, by)))
    return calls


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@pytest.fixture
def resolve(monkeypatch):
    """Make every name mean some addresses."""

    def to(*hosts):
        def getaddrinfo(_, port, *__, **___):
            return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (host, port)) for host in hosts]

        monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)

    return to


def errors(coordinator, *places):
    """Join from a thread for each number of processes, id and timeout."""
    with ThreadPoolExecutor(len(places)) as threads:
        join = pw.Cluster.join
        tasks = [threads.submit(join, coordinator, *x[:2], timeout=x[2]) for x in places]
    found = [task.exception() for task in tasks]
    assert all(each is None or type(each) is pw.ClusterError for each in found)
    return [each and str(each) for each in found]


@pytest.mark.parametrize("shared", [False, True])
def test_a_port_in_use_is_refused(shared, started):
    """Another coordinator's port allows sharing, by which two fits would get each other's peers."""
    with socket.create_server(("127.0.0.1", 0), reuse_port=shared) as taken:
        leader, peer = errors(f"127.0.0.1:{taken.getsockname()[1]}", (2, 0, 0.3), (2, 1, 0.3))
    assert "already in use" in leader
    assert "not complete within 0.3 seconds" in peer
    assert not started


def test_a_peer_that_never_comes_is_named_to_those_that_did(port, started):
    found = errors(f"127.0.0.1:{port}", (3, 0, 1.5), (3, 1, 60))
    assert all("lacks 1 of its 3 processes, such as process 2" in each for each in found)
    assert not started


def test_a_leader_that_never_comes_is_an_error(port):
    assert "refused" in errors(f"127.0.0.1:{port}", (2, 1, 0.1))[0]


def test_a_peer_that_gave_up_is_not_counted(port):
    leader, _ = errors(f"127.0.0.1:{port}", (3, 0, 1.5), (3, 1, 0.5))
    assert "lacks 2 of its 3" in leader


@pytest.mark.parametrize("second", [(3, 1, 60), (4, 2, 60)])
def test_places_that_disagree_are_refused(port, second):
    found = errors(f"127.0.0.1:{port}", (3, 0, 60), (3, 1, 60), second)
    assert all("an id of its own" in each for each in found)


def test_joining_too_late_is_refused_before_the_others_count_on_it(port, monkeypatch):
    monkeypatch.setattr("jax._src.xla_bridge.backends_are_initialized", lambda: True)
    assert "before JAX computes" in errors(f"127.0.0.1:{port}", (2, 1, 60))[0]


def test_the_runtime_listens_where_the_peers_came(port, resolve, started):
    resolve("127.0.0.1")
    assert errors(f"node1:{port}", (3, 0, 60), (3, 1, 60), (3, 2, 60)) == [None] * 3
    options = {process_id: options for _, _, process_id, options in started}
    assert options[0]["coordinator_bind_address"] == f"127.0.0.1:{port}"
    assert [each["cluster_detection_method"] for each in options.values()] == ["deactivate"] * 3


def test_a_place_that_a_scheduler_gives_is_waited_for_too(port, monkeypatch):
    finder = "jax._src.clusters.ClusterEnv.auto_detect_unset_distributed_params"
    monkeypatch.setattr(finder, lambda address, *_: (address, 5, 0, [0]))
    with pytest.raises(pw.ClusterError, match="lacks 4 of its 5"):
        pw.Cluster.join(f"127.0.0.1:{port}", detect=True, timeout=0.01)


def test_a_name_is_bound_to_its_network_address_and_not_to_loopback(resolve):
    resolve("127.0.1.1", "192.0.2.7")
    _, own = rendezvous._listening_address(rendezvous.Address("node1", 8476))
    assert str(own) == "192.0.2.7:8476"


def test_a_name_that_means_only_loopback_is_given_as_the_cause(port, resolve):
    resolve("127.0.0.1")
    assert "'node1' means only the loopback" in errors(f"node1:{port}", (2, 0, 0.01))[0]
    assert "loopback" not in errors(f"localhost:{port}", (2, 0, 0.01))[0]


@pytest.mark.parametrize("text", [None, ":80", "node:0", "node:65536", "node:80/x", "::1:80"])
def test_a_coordinator_needs_a_host_and_a_port(text):
    with pytest.raises(pw.ModelError, match="host:port"):
        pw.Cluster.join(text, 2, 0)
