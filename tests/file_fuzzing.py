"""Spoilt copies of the stored fits, which must each load or give one of the library's errors.

`python tests/file_fuzzing.py 10000` tries that many of each of the two kinds of damage.
"""

import contextlib
import copy
import functools
import io
import json
import sys
import tempfile
from pathlib import Path

import fuzzing
import numpy as np
import safetensors.numpy
import saved_fits

import platewise as pw
from platewise.cli import main
from platewise.io.archive import container

FILES = sorted(Path(__file__).parent.rglob("stored/*.pw"))

_VALUES = [None, True, False, 0, -1, 1, 2, 7, 4096, 65536, 10**12, 10**400, 0.5, 1e308, np.nan, ""]
_VALUES += ["x", "\ud800\x1b[2J", "ordinal", "deep", "mixed", "numpyro", "hierarchy", "expanded"]
_VALUES += [[], {}, [[]], [None], [0], [65536] * 3, ["a", "b"], {"a": {}}, ["array", 99]]
_DTYPES = [bool, np.uint8, np.int32, np.int64, np.float16, np.float32, np.float64, np.complex64]

contents, _code_of = functools.cache(container.read), functools.cache(saved_fits.code_of)


def sealed(document, arrays, version=container.VERSION):
    """Return a file with a correct checksum, whatever it holds."""
    text = document.decode() if isinstance(document, bytes) else json.dumps(document)
    metadata = {"format": "platewise", "version": str(version), "document": text}
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    return safetensors.numpy.save(arrays, metadata | {"sha256": container.digest(metadata, arrays)})


def by_bytes(rng, source):
    data = bytearray(source.read_bytes())
    for _ in range(rng.choice([1, 1, 2, 8])):
        end = rng.choice([8, *[8 + int.from_bytes(data[:8], "little")] * 4, len(data)])
        at = rng.randrange(min(end, len(data)) or 1)
        match rng.randrange(6):
            case 0:
                del data[at:]
            case 1:
                data[at : at + rng.randrange(9)] = rng.randbytes(rng.randrange(9))
            case 2 | 3:
                data[at : at + 1] = bytes([rng.choice(b'0123456789 ,:"[]{}\\')])
            case _:
                data[at : at + 1] = bytes(x ^ 1 << rng.randrange(8) for x in data[at : at + 1])
    return bytes(data)


def by_structure(rng, source):
    document, arrays, version = contents(source)
    root, arrays = [copy.deepcopy(document)], dict(arrays)
    for _ in range(rng.choice([1, 1, 1, 3])):
        if rng.random() < 0.6:
            _change_document(rng, root)
        else:
            _change_arrays(rng, arrays)
    return sealed(root[0], arrays, version if rng.random() < 0.95 else rng.randrange(5))


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    return [place for key in keys for place in [(node, key), *_places(node[key])]]


def _change_document(rng, root):
    places = _places(root)
    (node, key), (other, other_key) = rng.choice(places), rng.choice(places)
    match rng.randrange(6):
        case 0 if node is not root:
            del node[key]
        case 1 if node is not root and isinstance(node, list):
            node.append(copy.deepcopy(node[key]))
        case 2:
            node[key] = copy.deepcopy(other[other_key])
        case _:
            node[key] = copy.deepcopy(rng.choice(_VALUES))


@np.errstate(all="ignore")
def _change_arrays(rng, arrays):
    name, other = rng.choices(sorted(arrays), k=2)
    array = np.atleast_1d(arrays.pop(name)).real
    changes = [
        lambda: array.astype(rng.choice(_DTYPES)),
        lambda: np.full(array.shape, rng.choice([np.nan, np.inf, -1, 0, 91, 1e9])).astype(
            array.dtype
        ),
        lambda: np.zeros(rng.choice([(0,), (0, 2**23), (2**40, 0), (2, 0), ()]), array.dtype),
        lambda: rng.choice([array[1:], array[..., :1], array[None], array.T, array.ravel()]),
        lambda: arrays.get(other, array),
    ]
    if rng.random() < 0.9:
        arrays[name + rng.choice([""] * 9 + [".0"])] = rng.choice(changes)()


def run(spoil, count, folder, files=FILES):
    """Return what `fuzzing.run` does, for `load` and then for the `summary` command."""
    path = Path(folder) / "spoilt.pw"

    def make(rng):
        path.write_bytes(spoil(rng, source := rng.choice(files)))
        return source

    def opened(reader, source):
        try:
            reader(source)
        except pw.PlatewiseError as error:
            assert path.name in str(error), error  # noqa: PT017
            raise
        if spoil is by_bytes:
            np.testing.assert_equal(container.read(path), contents(source))

    def load(source):
        repr(pw.load(path, **_code_of(saved_fits.kind_of(source))))

    def summarise(_):
        with contextlib.redirect_stdout(io.StringIO()):
            main.summary(path)
            main.summary(path, as_json=True)

    return [fuzzing.run(make, functools.partial(opened, x), count) for x in (load, summarise)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for spoil in by_bytes, by_structure:
            for outcomes, faults, longest in run(spoil, int(sys.argv[1]), folder):
                print(f"{spoil.__name__}: {dict(outcomes)}, {len(faults)} faults, {longest:.2f} s")
                for case, fault in faults[:20]:
                    print(f"  {case.name}: {fault!a}")
