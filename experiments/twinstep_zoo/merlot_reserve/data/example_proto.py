"""Parses the protobuf message `Example`, which is the payload of a TFRecord.

Its fields are declared to the protobuf library here, since TensorBoard and Grain lack its class,
the package `tfrecord` imports torch, and `tfd-utils` holds protobuf below version 6.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from twinstep.errors import import_extra

EXTRA = "tfrecord"
_SCHEMA = """
name: "example.proto"
syntax: "proto3"
message_type {
  name: "Bytes"
  field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED }
}
message_type {
  name: "Floats"
  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED }
}
message_type {
  name: "Integers"
  field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED }
}
message_type {
  name: "Feature"
  oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type: TYPE_MESSAGE type_name: ".Bytes" oneof_index: 0 }
  field { name: "float" number: 2 type: TYPE_MESSAGE type_name: ".Floats" oneof_index: 0 }
  field { name: "int64" number: 3 type: TYPE_MESSAGE type_name: ".Integers" oneof_index: 0 }
}
message_type {
  name: "Entry"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type: TYPE_MESSAGE type_name: ".Feature" }
}
message_type {
  name: "Features"
  field { name: "entries" number: 1 type: TYPE_MESSAGE type_name: ".Entry" label: LABEL_REPEATED }
}
message_type {
  name: "Example"
  field { name: "features" number: 1 type: TYPE_MESSAGE type_name: ".Features" }
}
"""


class Feature(NamedTuple):
    kind: str | None
    """Is `bytes`, `float` or `int64`, or None for a feature that holds no list."""
    values: Sequence[Any]


def features_in(payload: bytes) -> dict[str, Feature]:
    """Returns an example's features by name. Raises `ValueError` for any other bytes."""
    example = example_class()()
    try:
        example.ParseFromString(payload)
    except _protobuf("message").DecodeError as error:
        raise ValueError(str(error)) from None
    return {entry.name: _listed(entry.feature) for entry in example.features.entries}


def _listed(feature: Any) -> Feature:
    kind = feature.WhichOneof("kind")
    return Feature(kind, getattr(feature, kind).value if kind else ())


@functools.cache
def example_class() -> Any:
    """Returns the message's class, from a pool of its own so that its names clash with nothing."""
    file = _protobuf("text_format").Parse(
        _SCHEMA, _protobuf("descriptor_pb2").FileDescriptorProto()
    )
    pool = _protobuf("descriptor_pool").DescriptorPool()
    pool.Add(file)
    return _protobuf("message_factory").GetMessageClass(pool.FindMessageTypeByName("Example"))


def _protobuf(module: str) -> Any:
    return import_extra(f"google.protobuf.{module}", EXTRA)
