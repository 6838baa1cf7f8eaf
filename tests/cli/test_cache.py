"""Processes that share a compilation cache do not empty it for each other."""

import filelock
import jax
import pytest
from jax._src import compilation_cache
from jax._src.lru_cache import LRUCache

from platewise.cli import cache


def test_waiting_too_long_for_the_lock_leaves_the_cache_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(cache.folder()))
    store = LRUCache(str(cache.folder()), max_size=2**20, lock_timeout_secs=0)
    store.put("program", b"whole")
    monkeypatch.setattr(compilation_cache, "is_cache_used", lambda _: True)
    monkeypatch.setattr(compilation_cache, "_get_cache", lambda _: store)
    with filelock.FileLock(store.lock_path), pytest.warns(UserWarning, match="lock") as caught:
        jax.jit(lambda x: x + 1).lower(1.0).compile()
    assert all(cache.handles(str(each.message)) for each in caught)
    assert store.get("program") == b"whole"
