"""One device, four devices and two processes give one answer."""

import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import examples
import numpy as np
import pytest
import scale_worker

import platewise as pw
from platewise.runtime.cluster import ALONE, _decoded, _encoded


def run(*arguments, devices=1):
    command = [sys.executable, scale_worker.__file__, *map(str, arguments)]
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
    output = subprocess.check_output(command, env=environment, timeout=400)
    return json.loads(output.splitlines()[-1])


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("sharing") / "table.parquet", np.random.default_rng(0)
    sizes = np.r_[rng.geometric(1 / 3, 1200), 60]
    examples.simulate("poisson", sizes).sample(frac=1, random_state=0).to_parquet(path)
    return path


@pytest.fixture(scope="module")
def alone(table):
    return json.loads(scale_worker.of_both(table, ALONE))


def assert_agree(found, alone):
    """Only the order of sums in single precision differs."""
    for kind in ("mixed", "deep"):
        assert found[kind]["value"] == pytest.approx(alone[kind]["value"], rel=1e-5)
        size = np.abs(alone[kind]["gradient"]).max()
        np.testing.assert_allclose(
            found[kind]["gradient"], alone[kind]["gradient"], atol=1e-5 * size
        )
    np.testing.assert_allclose(found["deep"]["chains"], alone["deep"]["chains"], atol=1e-3)
    np.testing.assert_allclose(found["mixed"]["mean"], alone["mixed"]["mean"], rtol=1e-3)
    ours, theirs = (each["mixed"]["summary"] for each in (found, alone))
    assert (ours["verdict"], ours["rows"], ours["groups"]) == ("ok", theirs["rows"], {"g": 1201})
    for name, each in theirs["parameters"].items():
        assert abs(ours["parameters"][name]["estimate"] - each["estimate"]) < 0.01 * each["sd"]


def test_four_devices_agree_with_one(table, alone):
    found = run(table, devices=4)
    assert (found["mixed"]["devices"], found["deep"]["devices"]) == (4, 4)
    assert_agree(found, alone)


def test_two_processes_agree_with_one_and_share_their_errors(table, alone):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(lambda number: run(table, address, 2, number), range(2))
    rows = [each["mixed"]["rows"] for each in (first, second, alone)]
    assert 0 < rows[0] != rows[1] == rows[2] - rows[0]
    assert [each["mixed"]["shards"] for each in (first, second, alone)] == [2, 2, 4]
    assert [each["deep"]["slots"] for each in (first, second, alone)] == [32, 32, 64]
    assert first["mixed"]["summary"] == second["mixed"]["summary"]
    assert_agree(first, alone)
    assert first["errors"][0].startswith("ModelError memory must be a number above 0")
    assert second["errors"][0].startswith("ClusterError Process 0: memory must be")
    assert all("must be given the same data" in each["errors"][1] for each in (first, second))


class Echo(pw.Cluster):
    """One process, whose values come back as another's would."""

    def gather(self, value):
        return [_decoded(_encoded(value))]


@pytest.mark.parametrize(
    ("response", "options"),
    [
        ("x", {"ml": True}),
        pytest.param("x", {"ml": True, "dispersion": "~ f"}, marks=pytest.mark.slow),
        pytest.param("y", {"ml": True, "family": "poisson"}, marks=pytest.mark.slow),
    ],
)
def test_the_intervals_of_few_groups_survive_an_exchange(response, options):
    table = examples.simulate("poisson", np.full(8, 12))
    formula = f"{response} ~ f + (1 | g)"
    # Only a table in several pieces is ever gathered.
    found = pw.fit(formula, table, cluster=Echo(), memory=1e-4, **options)
    direct = pw.fit(formula, table, memory=1e-4, **options)
    np.testing.assert_allclose(found.summary().to_frame(), direct.summary().to_frame(), rtol=1e-6)


def test_chains_on_disk_take_the_same_steps(alone):
    found = scale_worker.of_deep(ALONE, memory=1e-9)
    assert (found["window"], alone["deep"]["window"]) == (2, None)
    np.testing.assert_array_equal(found["chains"], np.float32(alone["deep"]["chains"]))


def test_a_message_keeps_its_numbers_exactly():
    arrays = [np.arange(6, dtype=np.int32).reshape(2, 3).T, np.empty((0, 2)), np.float32(0.1)]
    found = _decoded(_encoded({"text": "é\n", "numbers": (0.1 + 0.2, -np.inf), "arrays": arrays}))
    assert (found["text"], found["numbers"]) == ("é\n", [0.1 + 0.2, -np.inf])
    for each, given in zip(found["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(each, given, strict=True)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        (("node", 2, 0), "host:port"),
        (("node:1", None, 0), "processes"),
        (("node:1", 2, 2), "0 to 1"),
    ],
)
def test_a_bad_place_is_refused_before_any_connection(place, message):
    with pytest.raises(pw.ModelError, match=message):
        pw.Cluster.join(*place)
