import threading

import joblib
import pytest
from distributed import Client

from unalike import InputError
from unalike.jobs import workers


def validate_on_worker_only(device):
    if device == "cuda:7" or threading.current_thread() is threading.main_thread():
        raise InputError(f"Cannot use the device {device!r}")
    return device


def test_cluster_device_is_validated_on_the_workers(monkeypatch):
    monkeypatch.setattr(workers, "validate_device", validate_on_worker_only)
    with pytest.raises(InputError, match="cuda"):
        workers.validate_worker_device("cuda")
    with Client(processes=False, n_workers=1, dashboard_address=None), joblib.parallel_config("dask"):
        assert workers.validate_worker_device("cuda") == "cpu"
        with pytest.raises(InputError, match="cuda:7"):
            workers.validate_worker_device("cuda:7")
