import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import huggingface_hub
import pytest
from detectron2.checkpoint.catalog import ModelCatalog
from detectron2.utils.file_io import Detectron2Handler

from repadapter_d2 import UserError
from repadapter_d2.pretrained.sources import OFFICIAL_DOWNLOADS, fetch
from repadapter_d2.runs.folder import RunFolder


@pytest.fixture
def server(tmp_path, monkeypatch):
    """The address of a local server that holds one file."""
    folder = tmp_path / "served" / "ImageNetPretrained" / "MSRA"
    folder.mkdir(parents=True)
    (folder / "R-50.pkl").write_bytes(b"weights")
    monkeypatch.setenv("FVCORE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with HTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{httpd.server_port}"
        httpd.shutdown()


@pytest.mark.parametrize("scheme", ["url", "detectron2", "catalog", "pretrained"])
def test_remote_file_is_downloaded_once(scheme, server, tmp_path, monkeypatch):
    url = f"{server}/ImageNetPretrained/MSRA/R-50.pkl"
    monkeypatch.setattr(Detectron2Handler, "S3_DETECTRON2_PREFIX", f"{server}/")
    monkeypatch.setattr(ModelCatalog, "S3_C2_DETECTRON_PREFIX", server)
    monkeypatch.setitem(OFFICIAL_DOWNLOADS, "swav", url)
    spec = {
        "url": url,
        "detectron2": "detectron2://ImageNetPretrained/MSRA/R-50.pkl",
        "catalog": "catalog://ImageNetPretrained/MSRA/R-50",
        "pretrained": "pretrained://swav",
    }[scheme]
    assert fetch(spec).read_bytes() == b"weights"
    (tmp_path / "served/ImageNetPretrained/MSRA/R-50.pkl").unlink()
    assert fetch(spec).read_bytes() == b"weights"


def test_failed_download_names_the_address(server):
    with pytest.raises(UserError, match=r"absent\.pth.*404"):
        fetch(f"{server}/absent.pth")


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        ("pretrained://moco", "supervised, pirl, mocov2, swav"),
        ("hf://resnet50", "hf://owner/name"),
        ("catalog://nothing", "not present in the catalog"),
        ("typo://model.pth", "do not exist"),
        ("no/such/model.pth", "do not exist"),
    ],
)
def test_bad_spec_is_refused(spec, cause):
    with pytest.raises(UserError, match=cause):
        fetch(spec)


@pytest.mark.parametrize("name", ["model.pth", "model.safetensors", "pytorch_model.bin"])
def test_model_folder_gives_its_weights(name, tmp_path):
    with pytest.raises(UserError, match=name):
        fetch(str(tmp_path))
    (tmp_path / name).touch()
    assert fetch(str(tmp_path)) == fetch(str(tmp_path / name)) == tmp_path / name


def test_run_folder_gives_its_last_checkpoint(tmp_path):
    (tmp_path / "last_checkpoint").write_text("model_0000019.pth\n")
    with pytest.raises(UserError, match=r"last_checkpoint names .*model_0000019\.pth"):
        RunFolder(tmp_path).model_path()
    (tmp_path / "model_0000019.pth").touch()
    assert RunFolder(tmp_path).model_path() == tmp_path / "model_0000019.pth"


def test_a_hub_revision_and_an_offline_cache(tmp_path, monkeypatch):
    commit, repository = "a" * 40, tmp_path / "models--owner--name"
    snapshot = repository / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/v2").write_text(commit)
    (snapshot / "model.safetensors").touch()
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"config\.json, which gives the preprocessing"):
        fetch("hf://owner/name@v2")
    (snapshot / "config.json").write_text('{"pretrained_cfg": {}}')
    assert fetch("hf://owner/name@v2") == snapshot / "model.safetensors"
    assert fetch(f"hf://owner/name@{commit}/model.safetensors") == snapshot / "model.safetensors"
    with pytest.raises(UserError, match="Cannot fetch"):
        fetch("hf://owner/name")
