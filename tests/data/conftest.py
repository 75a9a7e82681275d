import os
import socket

import pytest


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Both sources are a port of ours that refuses, so that no test can reach the real hosts."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("WINDTUNNEL_CIFAR_URL", address)
        monkeypatch.setenv("HF_ENDPOINT", address)
        yield address
