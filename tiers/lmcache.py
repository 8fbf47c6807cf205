"""A tier over LMCache's L2 adapters: `lmcache:///adapter.json` names an `--l2-adapter` spec.

An adapter loads only into a buffer of the object's exact size. So a value is two objects: the
body, whose name includes its length, and a one-page record of that length, which is written last.

Invariants:
- Every object's model name starts with `kvferry-`, which keeps LMCache's own objects apart.
- An adapter's task cannot be cancelled, so it sees only scratch memory, which is not reused or
  freed until the task has ended or the adapter is closed.
- An adapter that failed once is replaced: the native ones neither reconnect nor resynchronise.
"""

import json
import mmap
import os
import re
import select
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import redis
from pydantic import Field
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvferry.tiers.interface import ALIGNMENT, Tier, Value
from kvferry.tiers.settings import ConfigError, Settings, suggest
from kvferry.tiers.url import TierUrl

try:
    from lmcache.v1.distributed.api import ObjectKey
    from lmcache.v1.distributed.l2_adapters import create_l2_adapter
    from lmcache.v1.distributed.l2_adapters.config import get_l2_adapter_config_class
    from lmcache.v1.distributed.l2_adapters.resp_l2_adapter import RESPL2AdapterConfig
    from lmcache.v1.memory_management import BytesBufferMemoryObj
    from lmcache.v1.platform import consume_fd
except ImportError as error:
    raise ConfigError(
        f"An lmcache:// tier needs LMCache ({error}). In kvferry's source folder, run: "
        "uv pip install --override overrides.txt '.[lmcache]'"
    ) from None

# The other adapters own a device, keep their index in one process, need LMCache's own pool,
# or log their credentials.
_TYPES = ["aerospike", "bigtable", "fs", "fs_native", "hf3fs", "hfbucket", "mooncake_store"]
_TYPES += ["plugin", "resp", "s3", "sagemaker-hyperpod", "valkey"]
# LMCache's server applies these, not the adapter. Ignored, they would be a false promise.
_SERVER_SETTINGS = ["eviction", "max_capacity_gb", "serde"]
_SECRET = re.compile(r'"[^"]*(?:pass|secret|token|key|cred)[^"]*": "(.+?)(?<!\\)"', re.IGNORECASE)
_LOGIN_TIMEOUT_S = 3
_LOOKUP_BATCH = 1024
_STORES_PER_ADAPTER = 50_000  # The native adapters remember every key that they have stored.


class _Options(Settings):
    timeout_s: float = Field(default=10, gt=0, le=3600)


def _name(key: str, body_bytes: int = 0) -> ObjectKey:
    """Names a key's record or, given its length, its body."""
    namespace, digest = key.split("-")
    return ObjectKey(bytes.fromhex(digest), f"kvferry-{namespace}", 0, body_bytes)


def _record(body_bytes: int) -> memoryview:
    """Fills a page, for direct I/O, with copies of the length, which show up any damage."""
    return memoryview(body_bytes.to_bytes(8, "little") * (ALIGNMENT // 8))


def _batches(names: list[ObjectKey], views: list[memoryview]) -> Iterator[tuple[Any, Any]]:
    """Yields names with their objects, one size at a time, as the `resp` adapter requires."""
    for size in set(map(len, views)):
        chosen = [len(view) == size for view in views]
        yield [*compress(names, chosen)], [*map(BytesBufferMemoryObj, compress(views, chosen))]


_CANARY = _name("canary-00")


def _try_login(config: RESPL2AdapterConfig, timeout_s: float) -> None:
    """Raises unless the server answers and accepts the credentials.

    The `resp` adapter reports a refusal as silence. And closing it waits for its logins while
    holding the GIL, so one that was opened on a frozen server would freeze the engine.
    """
    username = config.username or os.environ.get("LMCACHE_RESP_USERNAME")
    password = config.password or os.environ.get("LMCACHE_RESP_PASSWORD")
    try:
        with redis.Redis(
            config.host,
            config.port,
            username=username if password else None,
            password=password,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        ) as client:
            client.ping()
    except redis.AuthenticationError:
        raise PermissionError(
            "the server refuses the user or password. Check those in the file, "
            "or LMCACHE_RESP_USERNAME and LMCACHE_RESP_PASSWORD."
        ) from None
    except redis.ResponseError:
        pass  # It answers, though this user may not PING.
    except redis.RedisError as error:  # Its text may repeat the password.
        raise ConnectionError(
            f"LMCache's adapter cannot reach {config.host}:{config.port} ({type(error).__name__})."
        ) from None


class _Connection:
    """Blocking calls to one adapter, for one thread at a time."""

    def __init__(self, config: object, timeout_s: float) -> None:
        self._config, self._timeout_s = config, timeout_s
        self._lock = threading.Lock()
        self.adapter: Any = None

    def open(self) -> None:
        self._drop()
        if isinstance(self._config, RESPL2AdapterConfig):
            _try_login(self._config, min(self._timeout_s, _LOGIN_TIMEOUT_S))
        self.adapter = create_l2_adapter(self._config)
        self._scratch = memoryview(b"")
        self._num_stores = 0

    def _drop(self) -> None:
        adapter, self.adapter = self.adapter, None
        if adapter:
            adapter.close()

    def close(self) -> None:
        with self._lock:
            self._drop()

    @contextmanager
    def held(self) -> Iterator["_Connection"]:
        """Yields a connection that has just been seen to work."""
        with self._lock:
            try:
                # A lookup reports a broken connection as a miss, so ask for a known object.
                if not (self.adapter and self._num_stores < _STORES_PER_ADAPTER and self._works()):
                    self.open()
                    if not self._works():
                        self.store([_CANARY], [[_record(0)]])
                yield self
            except BaseException:
                self._drop()
                raise

    def _works(self) -> bool:
        return self.lookup([_CANARY])[0]

    def _wait(self, event_fd: int, result: Callable[[], Any]) -> Any:
        poller = select.poll()
        poller.register(event_fd, select.POLLIN)
        deadline = time.monotonic() + self._timeout_s
        while (outcome := result()) is None:
            if not poller.poll(max(0, deadline - time.monotonic()) * 1000):
                raise TimeoutError(
                    f"LMCache's adapter gave no answer in {self._timeout_s:g} s. "
                    "Check the store's address and credentials."
                )
            consume_fd(event_fd)
        return outcome

    def _carve(self, lengths: Sequence[int]) -> list[memoryview]:
        if len(self._scratch) < sum(lengths):
            self._scratch = memoryview(mmap.mmap(-1, sum(lengths), flags=mmap.MAP_PRIVATE))
        return [self._scratch[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]

    def lookup(self, names: list[ObjectKey]) -> list[bool]:
        if not names:
            return []
        task = self.adapter.submit_lookup_and_lock_task(names, {})
        event_fd = self.adapter.get_lookup_and_lock_event_fd()
        bitmap = self._wait(event_fd, lambda: self.adapter.query_lookup_and_lock_result(task))
        found = [bitmap.test(index) for index in range(len(names))]
        self.adapter.submit_unlock(list(compress(names, found)))
        return found

    def load(self, lengths: dict[ObjectKey, int]) -> dict[ObjectKey, memoryview]:
        """Returns the objects that exist. The views last until the next load or store."""
        # The `resp` adapter never finishes a load of a missing object.
        names = list(compress(lengths, self.lookup(list(lengths))))
        views = self._carve([lengths[name] for name in names])
        event_fd = self.adapter.get_load_event_fd()
        failed = []
        for batch, objects in _batches(names, views):
            task = self.adapter.submit_load_task(batch, objects)
            bitmap = self._wait(event_fd, partial(self.adapter.query_load_result, task))
            failed += [name for index, name in enumerate(batch) if not bitmap.test(index)]
        if failed:
            self.open()
            self._works()  # Times out on a dead store sooner than the deletion would.
            # Left in place, a truncated object would block its own replacement.
            self.adapter.delete(failed)
        return {name: view for name, view in zip(names, views, strict=True) if name not in failed}

    def store(self, names: list[ObjectKey], values: Sequence[Value]) -> None:
        views = self._carve([sum(map(len, parts)) for parts in values])
        for view, parts in zip(views, values, strict=True):
            np.concatenate(parts, out=np.asarray(view))  # numpy copies without the GIL.
        self._num_stores += len(names)
        event_fd = self.adapter.get_store_event_fd()
        for batch, objects in _batches(names, views):
            task = self.adapter.submit_store_task(batch, objects)
            results = self._wait(event_fd, lambda: self.adapter.pop_completed_store_tasks() or None)
            if not results[task].is_successful():
                raise OSError("LMCache's adapter failed to store. Check its room and credentials.")

    def lengths(self, keys: Sequence[str]) -> list[int]:
        """Returns each body's length, or 0 where the record is missing. Deletes damaged ones."""
        pages = self.load({_name(key): ALIGNMENT for key in keys})
        claimed = {name: int.from_bytes(page[:8], "little") for name, page in pages.items()}
        sound = {name: n for name, n in claimed.items() if bytes(pages[name]) == _record(n).obj}
        self.adapter.delete([name for name in pages if name not in sound])
        return [sound.get(_name(key), 0) for key in keys]


def _read_spec(url: TierUrl) -> dict[str, Any]:
    fix = "Write lmcache:///path/to/adapter.json, a file that holds one --l2-adapter JSON object."
    if url.host or url.username or url.password:
        raise ConfigError(f"Tier {url} takes no host or credentials. {fix}")
    try:
        spec = json.loads(Path(url.path).read_bytes())
    except (OSError, ValueError) as error:
        raise ConfigError(f"Tier {url}: {error}. {fix}") from None
    if not isinstance(spec, dict) or not isinstance(spec.get("type"), str):
        raise ConfigError(f'Tier {url}: the file names no "type". {fix}')
    spec["type"] = kind = spec["type"].strip().lower()
    if kind not in _TYPES:
        raise ConfigError(f"Tier {url}: cannot use adapter type {kind!r}. {suggest(kind, _TYPES)}")
    for name in filter(spec.get, _SERVER_SETTINGS):
        raise ConfigError(f"Tier {url}: only LMCache's server applies {name!r}. Remove it.")
    return spec


class LMCacheTier(Tier):
    def __init__(self, url: TierUrl) -> None:
        timeout_s = url.options(_Options).timeout_s
        spec = _read_spec(url)
        try:
            config = get_l2_adapter_config_class(spec["type"]).from_dict(spec)
            # Two adapters, so that no load queues behind a store.
            self._reader = _Connection(config, timeout_s)
            self._writer = _Connection(config, timeout_s)
            self._reader.open()
        except Exception as error:
            # Adapters wrap a missing client library in a RuntimeError, as they do an outage.
            lasting = (ImportError, LookupError, TypeError, ValueError)
            bad_path = (FileExistsError, NotADirectoryError, PermissionError)
            if any(isinstance(e, lasting + bad_path) for e in (error, error.__cause__)):
                reason = str(error)
                for secret in _SECRET.findall(json.dumps(spec)):
                    reason = reason.replace(json.loads(f'"{secret}"'), "***")
                raise ConfigError(f"Tier {url}: the adapter cannot be used: {reason}") from None

    def contains(self, keys: Sequence[str]) -> list[bool]:
        found = []
        with self._reader.held() as reader:
            for start in range(0, len(keys), _LOOKUP_BATCH):
                found += reader.lookup([_name(key) for key in keys[start : start + _LOOKUP_BATCH]])
        return found

    def read(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[int]:
        with self._reader.held() as reader:
            wanted = list(zip(keys, reader.lengths(keys), buffers, strict=True))
            bodies = reader.load({_name(k, n): n for k, n, into in wanted if 0 < n <= len(into)})
            lengths, lost = [], []
            for key, length, buffer in wanted:
                if not 0 < length <= len(buffer):
                    length = 0
                elif (body := bodies.get(_name(key, length))) is None:
                    length = 0
                    lost.append(_name(key))
                else:
                    np.copyto(np.asarray(buffer[:length]), np.asarray(body))
                lengths.append(length)
            # A record without its body would promise a hit for ever.
            reader.adapter.delete(lost)
        return lengths

    def write(
        self, keys: Sequence[str], values: Sequence[Value], *, age_s: float = 0.0
    ) -> list[bool]:
        if keys:
            lengths = [sum(map(len, parts)) for parts in values]
            with self._writer.held() as writer:
                writer.store(list(map(_name, keys, lengths)), values)
                writer.store(list(map(_name, keys)), [[_record(n)] for n in lengths])
        return [True] * len(keys)

    def delete(self, keys: Sequence[str]) -> None:
        with self._writer.held() as writer:
            bodies = [_name(k, n) for k, n in zip(keys, writer.lengths(keys), strict=True) if n]
            writer.adapter.delete([*map(_name, keys), *bodies])

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
