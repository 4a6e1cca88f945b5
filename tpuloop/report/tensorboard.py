"""Rows of metrics as TensorBoard events."""

import html
import io
import time
from collections.abc import Iterable, Mapping
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
from tensorboard.compat.proto.tensor_pb2 import TensorProto
from tensorboard.summary.writer.record_writer import RecordWriter

FOLDER = "tensorboard"


def file_name(launch: int) -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"{FOLDER}/events.out.tfevents.{launch:010}.tpuloop"


def opening(step: int, history: Iterable[dict[str, Any]]) -> bytes:
    """A session that starts at `step` makes TensorBoard drop what it has from that step on."""
    start = SessionLog(status=SessionLog.START)
    records = [_record(file_version="brain.Event:2"), _record(step=step, session_log=start)]
    records += [row(each.pop("step"), each) for each in history if each["step"] >= step]
    return b"".join(records)


def row(step: int, values: Mapping[str, Any]) -> bytes:
    points = [_point(k, v) for k, v in values.items() if v is not None]
    return _record(step=step, summary=Summary(value=points))


def _point(name: str, value: float | str | list[Any]) -> Any:
    if not isinstance(value, str | list):
        return Summary.Value(tag=name, simple_value=value)
    shown = f"<pre>{html.escape(str(value))}</pre>"  # or TensorBoard would read it as Markdown
    text = TensorProto(dtype="DT_STRING", string_val=[shown.encode(errors="backslashreplace")])
    plugin = SummaryMetadata(plugin_data=SummaryMetadata.PluginData(plugin_name="text"))
    return Summary.Value(tag=name, metadata=plugin, tensor=text)


def _record(**fields: Any) -> bytes:
    buffer = io.BytesIO()
    RecordWriter(buffer).write(Event(wall_time=time.time(), **fields).SerializeToString())
    return buffer.getvalue()
