"""Against a local S3 server."""

import subprocess
import sys
import threading
import time

import boto3
import fsspec
import mrcfile
import numpy as np
import pytest
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

import ddw
from ddw.errors import InputError, StorageError
from ddw.storage.remote import Destination
from tests.support import TINY_SUBTOMOS, assert_same_model, halves_in, tiny_fit


class Server:
    """Moto, which counts downloads and can be told to fail for a while."""

    def __init__(self):
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.downloads, self.failures, self.failing_until, self.fail_at = [], 0, 0.0, None
        self.conditional_status = None

    def __call__(self, environ, respond):
        if self.conditional_status and environ.get("HTTP_IF_NONE_MATCH"):
            self.failures += 1
            respond(self.conditional_status, [("Content-Length", "0")])
            return [b""]
        if self.fail_at and self.fail_at in environ["PATH_INFO"]:
            self.fail_at, self.failing_until = None, time.monotonic() + 4
        if time.monotonic() < self.failing_until:
            self.failures += 1
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond("503 Slow Down", [("Content-Length", "0")])
            return [b""]
        if environ["REQUEST_METHOD"] == "GET" and environ["PATH_INFO"].endswith(".mrc"):
            self.downloads.append(environ["PATH_INFO"])
            time.sleep(0.5)
        return self.moto(environ, respond)


@pytest.fixture
def s3(monkeypatch, phantom, tmp_path):
    server = Server()
    http = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    environ = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.server_port}",
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    fsspec.get_filesystem_class("s3").clear_instance_cache()
    server.client, server.bucket = boto3.Session().client("s3"), f"bucket-{http.server_port}"
    server.url = f"s3://{server.bucket}"
    server.client.create_bucket(Bucket=server.bucket)
    for name in ("even.mrc", "odd.mrc"):
        server.client.upload_file(str(phantom / name), server.bucket, name)
    yield server
    http.shutdown()


def keys(s3):
    return [entry["Key"] for entry in s3.client.list_objects_v2(Bucket=s3.bucket)["Contents"]]


@pytest.mark.slow
def test_two_ranks_fit_and_refine_through_a_server_that_fails_for_a_while(
    s3, models, phantom, tmp_path
):
    halves = {"tomo0_files": f"{s3.url}/even.mrc", "tomo1_files": f"{s3.url}/odd.mrc"}
    where = {"project_dir": tmp_path, "logdir": f"{s3.url}/logs"}
    ddw.prepare_data(**halves, **TINY_SUBTOMOS, project_dir=tmp_path)
    s3.fail_at = "resume.ckpt"
    fit = tiny_fit("matched", num_epochs=4, batch_size=1, resume=True)
    checkpoint = ddw.fit_model(**fit, **where, num_processes=2)
    assert checkpoint == f"{s3.url}/logs/version_0/checkpoints/epoch/epoch=3.ckpt"
    assert s3.failures > 0
    refine = halves | where | {"output_dir": f"{s3.url}/out", "precision": 32}
    ddw.refine_tomogram(**refine, num_processes=2)
    assert len([path for path in s3.downloads if "/out/" not in path]) == 2

    s3.client.download_file(s3.bucket, "out/even+odd_refined.mrc", str(tmp_path / "out.mrc"))
    s3.client.download_file(
        s3.bucket, checkpoint.removeprefix(s3.url + "/"), str(tmp_path / "last.ckpt")
    )
    assert_same_model(tmp_path / "last.ckpt", models["matched"])
    (local,) = ddw.refine_tomogram(
        **halves_in(phantom),
        model_checkpoint_file=checkpoint,
        scratch_dir=tmp_path,
        precision=32,
        return_tomos=True,
    )
    assert np.allclose(mrcfile.read(tmp_path / "out.mrc"), local, atol=1e-5)

    # Another node has none of the local side.
    assert ddw.fit_model(**fit, **where, scratch_dir=tmp_path / "other") == checkpoint
    ddw.refine_tomogram(**refine, scratch_dir=tmp_path / "other", resume=True)
    assert [key for key in keys(s3) if key.startswith("out/")] == ["out/even+odd_refined.mrc"]
    ddw.refine_tomogram(**refine)
    assert "out/even+odd_refined.mrc~" in keys(s3)


READER = """
import contextlib, os, sys, time, types
from pathlib import Path
from ddw.storage import remote
url, folder, guarded = sys.argv[1], Path(sys.argv[2]), sys.argv[3] == "True"
if not guarded:
    unowned = lambda lease: types.SimpleNamespace(folder=lease.parent)
    remote.leased = lambda lease, _: contextlib.nullcontext(unowned(lease))
remote.Destination.at(url.rpartition("/")[0], folder).names()
(folder / f"ready-{os.getpid()}").touch()
while len(list(folder.glob("ready-*"))) < 3:
    time.sleep(0.01)
with remote.fetched(url, folder).open("rb") as file:
    time.sleep(1)
    sys.exit(os.fstat(file.fileno()).st_nlink == 0)
"""


@pytest.mark.slow
@pytest.mark.parametrize("guarded", [True, False])
def test_f5_an_input_is_staged_once_and_never_removed_under_a_reader(s3, tmp_path, guarded):
    command = [sys.executable, "-c", READER, f"{s3.url}/even.mrc", tmp_path, str(guarded)]
    codes = [process.wait(120) for process in [subprocess.Popen(command) for _ in range(3)]]
    assert (codes == [0, 0, 0] and len(s3.downloads) == 1) == guarded


def test_a_missing_object_is_named(s3, tmp_path):
    with pytest.raises(InputError, match=f"{s3.url}/absent.mrc does not exist"):
        ddw.prepare_data(
            tomo0_files=f"{s3.url}/absent.mrc", single=True, subtomo_size=16, project_dir=tmp_path
        )


@pytest.mark.parametrize(
    ("status", "won"),
    [(None, [True, False]), ("501 Not Implemented", [True, False]), ("412 No", [False, False])],
)
def test_a_claim_is_settled_at_once_by_any_kind_of_server(s3, tmp_path, status, won):
    s3.conditional_status, claim = status, Destination.at(f"{s3.url}/claim", tmp_path).claim
    assert [claim(), claim()] == won
    assert s3.failures == (2 if status else 0)


def test_a_server_that_keeps_failing_is_named(s3, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "3")
    s3.failing_until = time.monotonic() + 600
    with pytest.raises(StorageError, match=r"S3 failed on s3://.*AWS_ENDPOINT_URL"):
        Destination.at(f"{s3.url}/claim", tmp_path).claim()
    assert "goes on trying" in capsys.readouterr().err
