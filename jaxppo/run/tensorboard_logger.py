"""TensorBoard events. This is the only file that knows tensorboardX."""

import copy
import functools
import socket
import struct
import textwrap
import time
import uuid
from pathlib import Path
from typing import Any

from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.record_writer import masked_crc32c

from jaxppo.types import Metrics


class TensorBoard:
    """Writes one event for each iteration, without a queue.

    `SummaryWriter` makes an event of each number, which is slower than a small run's training,
    and cannot be made to drain its queue before a checkpoint. `EventsWriter` waits for the disk
    at every flush, which a sweep would do thousands of times a second.
    """

    def __init__(self, folder: Path, steps: int) -> None:
        # Filling in an event is several times as quick as making one.
        self._blank_event = functools.lru_cache(4)(_blank_event)
        folder.mkdir(exist_ok=True)
        # Files are read in the order of their names, and two may start in the same second.
        suffix = f".{len(list(folder.iterdir())):06}.{uuid.uuid4().hex[:8]}"
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}{suffix}"
        self._file = (folder / name).open("wb")
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # This hides whatever an interrupted run logged after its last checkpoint.
        start = SessionLog(status=SessionLog.START)
        self._write(Event(step=steps and steps + 1, session_log=start))

    def log(self, steps: int, metrics: Metrics) -> None:
        numbers = {name: x for name, x in metrics.items() if not isinstance(x, str)}
        event, slots = self._blank_event(tuple(numbers))
        event.step, event.wall_time = steps, time.time()
        for slot, value in zip(slots, numbers.values(), strict=True):
            slot.simple_value = value
        if len(numbers) < len(metrics):
            event = copy.deepcopy(event)
            for name in (name for name in metrics if name not in numbers):
                # Indented, so that Markdown shows it as it is.
                verbatim = textwrap.indent(metrics[name], "    ", lambda _: True)
                event.summary.MergeFrom(summary.text(name, verbatim))
        self._write(event)

    def flush(self) -> None:
        self._file.flush()

    def close(self) -> None:
        self._file.close()

    def _write(self, event: Event) -> None:
        """As a TFRecord: the length and then the bytes, each followed by its checksum."""
        data = event.SerializeToString()
        for part in (struct.pack("<Q", len(data)), data):
            self._file.write(part + struct.pack("<I", masked_crc32c(part)))


def _blank_event(names: tuple[str, ...]) -> tuple[Event, list[Any]]:
    event = Event()
    return event, [event.summary.value.add(tag=name) for name in names]
