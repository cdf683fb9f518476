"""Validate the device of tasks that may run on a cluster."""

from contextlib import suppress

from joblib.parallel import get_active_backend

from unalike.devices import validate_device
from unalike.errors import InputError


def validate_worker_device(device: str) -> str:
    """Validate `device` on the workers of joblib's Dask cluster, or in this process if there is no cluster.

    Returns:
        The device for computation in this process. It is "cpu" if only the workers have `device`.
    """
    client = getattr(get_active_backend()[0], "client", None)
    if client is None:
        return validate_device(device)
    client.run(validate_device, device)
    with suppress(InputError):
        return validate_device(device)
    return "cpu"
