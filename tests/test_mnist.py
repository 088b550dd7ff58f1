"""Real MNIST: finding it, downloading it from a loopback mirror, and learning it."""

import gzip
import http.server
import importlib.util
import shutil
import threading

import numpy as np
import pandas as pd
import pytest

import jaxdrop as jd
from jaxdrop.data import catalogue

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def mirror(monkeypatch):
    """Starts a server that answers as `respond(handler)` does, and points downloads at it."""
    if not importlib.util.find_spec("tensorflow_datasets"):
        pytest.skip("downloading needs TFDS")
    servers = []

    def start(respond):
        handler = type("Handler", (http.server.BaseHTTPRequestHandler,), {"do_GET": respond})
        servers.append(server := http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("JAXDROP_MIRROR", f"http://127.0.0.1:{server.server_port}")

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def send(handler, body, *, status=200, length=None):
    handler.send_response(status)
    handler.send_header("Content-Length", str(length or len(body)))
    handler.end_headers()
    handler.wfile.write(body)


def test_mnist_downloads_once_and_splits_in_file_order(mnist_dir, mirror, tmp_path):
    asked = []

    def respond(handler):
        asked.append(handler.path)
        send(handler, (mnist_dir / handler.path[1:]).read_bytes())

    mirror(respond)
    for _ in range(2):
        data = jd.load_dataset("mnist", data_dir=tmp_path)
    assert len(asked) == 4
    assert [path.name for path in tmp_path.iterdir()] == ["mnist"]
    labels = gzip.decompress((mnist_dir / "train-labels-idx1-ubyte.gz").read_bytes())[8:]
    assert np.concatenate([data.train.labels, data.validation.labels]).tolist() == list(labels)
    assert len(data.validation.labels) == 10_000


FAILURES = {
    "403": lambda handler: send(handler, b"", status=403),
    "SHA256 hash": lambda handler: send(handler, b"<html>Please log in</html>"),
    "IncompleteRead": lambda handler: send(handler, b"\x1f\x8b", length=9999),
    "timed out": lambda _: threading.Event().wait(30),
}


@pytest.mark.parametrize("cause", FAILURES)
def test_a_failed_download_says_what_to_put_where(mirror, tmp_path, monkeypatch, cause):
    mirror(FAILURES[cause])
    if cause == "timed out":
        monkeypatch.setattr(catalogue, "STALL_SECONDS", 0.5)
    with pytest.raises(jd.InputError, match=cause) as refusal:
        jd.load_dataset("kmnist", data_dir=tmp_path)
    assert f"Put these files in {tmp_path / 'kmnist'}" in str(refusal.value)
    assert "t10k-labels-idx1-ubyte.gz" in str(refusal.value)
    assert not list(tmp_path.iterdir())


def test_files_are_known_by_content_not_by_name(mnist_dir, tmp_path):
    for path in mnist_dir.glob("*.gz"):
        (tmp_path / path.stem).write_bytes(gzip.decompress(path.read_bytes()))
    assert len(jd.load_dataset("mnist", data_dir=tmp_path, validation=False).train.x) == 60_000
    shutil.copytree(mnist_dir, tmp_path / "fashion_mnist", copy_function=shutil.copyfile)
    with pytest.raises(jd.InputError, match="hold mnist, not fashion_mnist"):
        jd.load_dataset("fashion_mnist", data_dir=tmp_path)


def test_the_three_models_learn_mnist_at_the_default_rates(mnist_dir, command, optimised):
    status, output = command(
        "run",
        "--dataset=mnist",
        f"--data_dir={mnist_dir}",
        "--workdir=out",
        "--eval_every=20",
        "--arm=mlp:hidden=300/300:epochs=3",
        "--arm=softmax:model=softmax",
        "--arm=logistic:model=logistic:positive_class=0",
    )
    assert status == 0, output
    error = pd.read_csv("out/results.csv").set_index("arm")["test_error"]
    assert error["mlp"] < 0.04
    assert error["softmax"] < 0.082
    assert error["logistic"] < 0.012
