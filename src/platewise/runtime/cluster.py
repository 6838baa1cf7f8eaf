"""The processes of one fit. Each runs the same program, and branches only on what all have seen."""

import contextlib
import dataclasses
import io
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
lazy import jax
lazy from jax._src import clusters, xla_bridge
lazy from jax.experimental import multihost_utils

from platewise.errors import ClusterError, ModelError, require_positive, require_whole_number
from platewise.runtime import rendezvous

# Most messages fit in one frame of this many bytes, and so take one exchange.
_FRAME = 1024
_HEADER = np.dtype([("length", "<i8"), ("failed", "?")])
_HEARTBEAT_SECONDS = 40


@dataclasses.dataclass
class Cluster:
    """This process's place among those that share a fit. `join` makes one.

    Attributes:
        processes: Their number.
        process_id: This one's, from 0.
        wants_groups: Whether a fit ends by gathering what its answers need of every group.
        is_lost: Whether one has gone without a word, so that none can leave in good order.
    """

    processes: int = 1
    process_id: int = 0
    wants_groups: bool = True
    is_lost: bool = False
    _reported: BaseException | None = dataclasses.field(default=None, repr=False)

    @staticmethod
    def join(
        coordinator: str | None = None,
        processes: int | None = None,
        process_id: int | None = None,
        *,
        detect: bool = False,
        timeout: float = 300,
    ) -> Cluster:
        """Wait for the other processes. Call it once, before JAX computes anything.

        Args:
            coordinator: The `host:port` of process 0, which listens there and nowhere else.
            processes: Their number.
            process_id: This one's, from 0.
            detect: Let JAX find the last two, and this process's GPU, from Slurm or Open MPI.
            timeout: How many seconds to wait for the others, before raising a `ClusterError`.
        """
        address = rendezvous.Address.parse(coordinator)
        require_positive("timeout", timeout)
        if detect:
            # JAX's public call finds these too, but only on its way to waiting for the others.
            _, processes, process_id, _ = clusters.ClusterEnv.auto_detect_unset_distributed_params(
                coordinator, processes, process_id, None, None, None
            )
        require_whole_number("processes", processes, least=1)
        assert processes is not None
        require_whole_number("process_id", process_id, least=0, most=processes - 1)
        if xla_bridge.backends_are_initialized():
            raise ClusterError("Join a cluster once, and before JAX computes anything.")
        if process_id:
            rendezvous.wait_for_leader(address, processes, process_id, timeout)
        else:
            address = rendezvous.wait_for_peers(address, processes, timeout)
        # That service would swallow the SIGTERM by which a scheduler ends a job.
        with _setting("jax_enable_preemption_service", False):
            try:
                jax.distributed.initialize(
                    coordinator,
                    processes,
                    process_id,
                    cluster_detection_method=None if detect else "deactivate",
                    coordinator_bind_address=str(address),
                    heartbeat_timeout_seconds=_HEARTBEAT_SECONDS,
                )
            except (RuntimeError, ValueError) as error:
                raise ClusterError(f"Cannot join the cluster at {coordinator}: {error}") from error
        return Cluster(jax.process_count(), jax.process_index())

    @property
    def leads(self) -> bool:
        """Whether this is the one process that writes files."""
        return self.process_id == 0

    def gather[Shared](self, value: Shared) -> list[Shared]:
        """Return every process's value: arrays, in JSON's containers.

        A tuple, or an array of text, comes back as a list.
        """
        if self.processes == 1:
            return [value]
        return [_decoded(message) for message in self._exchange(_encoded(value))]

    def total(self, *values: Any) -> list[Any]:
        """Add up numbers or arrays, in one order everywhere, so that the sums are identical."""
        return [sum(each[1:], each[0]) for each in zip(*self.gather(values), strict=True)]

    def agreed[Shared](self, value: Shared) -> Shared:
        """Return process 0's value, for a choice that depends on a clock or a file."""
        return self.gather(value if self.leads else None)[0]  # type: ignore[return-value]

    def require_same(self, value: Any) -> None:
        """Refuse processes that were not given the same job, as far as a digest of it can tell."""
        if len(set(map(repr, self.gather(value)))) > 1:
            raise ModelError("Every process must be given the same data, model, options and seed.")

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """End in every process if the block fails in one, as the others next exchange."""
        try:
            with self.watching():
                yield
            self.gather(None)
        except BaseException as error:
            if self.processes > 1 and not self.is_lost and error is not self._reported:
                self._reported = error
                with contextlib.suppress(ClusterError):
                    self._exchange((str(error) or type(error).__name__).encode(), failed=True)
            raise

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Name the cause when one of JAX's collectives finds that a process has gone."""
        try:
            yield
        except (RuntimeError, ValueError) as error:
            if self.processes == 1 or not any(x in str(error).lower() for x in ("gloo", "nccl")):
                raise
            self.is_lost = True
            raise ClusterError(
                "Another process of this fit has stopped, or cannot be reached. Start them all "
                "again: with a checkpoint, the fit carries on from where it was."
            ) from error

    def _exchange(self, message: bytes, *, failed: bool = False) -> list[bytes]:
        room = _FRAME - _HEADER.itemsize
        header = np.array((len(message), failed), _HEADER).tobytes()
        frames = self._all_gather(header + message[:room], _FRAME)
        headers = [np.frombuffer(frame, _HEADER, 1)[0] for frame in frames]
        messages = [frame[_HEADER.itemsize :] for frame in frames]
        if (rest := max(int(each["length"]) for each in headers) - room) > 0:
            # Each length is a program to compile, so there are few of them.
            rests = self._all_gather(message[room:], 1 << (rest - 1).bit_length())
            messages = list(map(bytes.__add__, messages, rests, strict=False))
        messages = [each[: x["length"]] for each, x in zip(messages, headers, strict=True)]
        for number, header in enumerate(headers):
            if header["failed"] and not failed:
                self._reported = ClusterError(f"Process {number}: {messages[number].decode()}")
                raise self._reported
        return messages

    def _all_gather(self, content: bytes, length: int) -> list[bytes]:
        padded = np.frombuffer(content.ljust(length, b"\0"), np.uint8)
        with self.watching():
            return [each.tobytes() for each in multihost_utils.process_allgather(padded)]


ALONE = Cluster()


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    before = jax.config.values[name]
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


def _encoded(value: Any) -> bytes:
    """Write a line of JSON, and then the bytes of the arrays that it describes."""
    arrays = []

    def described(array: np.ndarray) -> Any:
        if array.dtype.kind == "T":
            return array.tolist()
        arrays.append(array.tobytes())
        return {"dtype": array.dtype.str, "shape": array.shape}

    text = json.dumps(value, default=described, separators=(",", ":"))
    return b"".join([text.encode(), b"\n", *arrays])


def _decoded(message: bytes) -> Any:
    stream = io.BytesIO(message)

    def restored(fields: dict[str, Any]) -> Any:
        if fields.keys() != {"dtype", "shape"}:
            return fields
        array = np.empty(fields["shape"], fields["dtype"])
        stream.readinto(array.reshape(-1).view(np.uint8).data)
        return array[()]

    return json.loads(stream.readline(), object_hook=restored)
