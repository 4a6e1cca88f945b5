"""A bucket's client does not survive a fork, and after gRPC has started, the fork may crash."""

import sys
from typing import Any

_CLIENTS = ("gcsfs.core", "GCSFileSystem"), ("s3fs.core", "S3FileSystem")


def has_bucket_client() -> bool:
    """Whether the user's code has opened one in this process."""
    return bool(_clients())


def has_grpc() -> bool:
    channels = "_storage_control_client", "_grpc_client"
    return any(getattr(client, name, None) for client in _clients() for name in channels)


def _clients() -> list[Any]:
    """fsspec keeps each class's instances."""
    kinds = [
        getattr(sys.modules[module], name) for module, name in _CLIENTS if module in sys.modules
    ]
    kinds += [subclass for kind in kinds for subclass in kind.__subclasses__()]
    return [client for kind in kinds for client in list(vars(kind).get("_cache", {}).values())]
