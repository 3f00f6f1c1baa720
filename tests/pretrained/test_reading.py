import argparse
import io
import os
import pickle
import random
import tarfile
from collections import defaultdict

import numpy as np
import pytest
import safetensors.torch
import torch

from repadapter_d2 import UserError
from repadapter_d2.pretrained.reading import read_file

from .layouts import dump

WRITERS = {
    "zip": torch.save,
    "zip, protocol 4": lambda content, path: torch.save(content, path, pickle_protocol=4),
    "legacy": lambda content, path: torch.save(content, path, _use_new_zipfile_serialization=False),
    "pickle 2": dump,
    "pickle 5": lambda content, path: dump(content, path, 5),
}
writers = pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)


class Calls:
    """Unpickling this calls `function(*arguments)`."""

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@writers
@pytest.mark.parametrize("through", ["shell", "exec"])
def test_a_file_that_would_run_a_command_does_not(write, through, tmp_path):
    marker, path = tmp_path / "marker", tmp_path / "weights"
    command = {
        "shell": Calls(os.system, f"touch '{marker}'"),
        "exec": Calls(exec, f"open({str(marker)!r}, 'w').close()"),
    }[through]
    write({"command": command, "weight": torch.arange(3.0)}, path)

    assert read_file(path)["weight"].tolist() == [0, 1, 2]
    assert not marker.exists()

    pickle.loads(pickle.dumps(command))
    assert marker.exists(), "an ordinary load does run it"


def test_a_command_in_the_bytes_of_a_pickled_tensor_does_not_run(tmp_path):
    marker, inner = tmp_path / "marker", io.BytesIO()
    torch.save(Calls(os.system, f"touch '{marker}'"), inner)
    dump(Calls(torch.storage._load_from_bytes, inner.getvalue()), tmp_path / "weights.pkl")
    with pytest.raises(UserError, match=r"weights\.pkl"):
        read_file(tmp_path / "weights.pkl")
    assert not marker.exists()


@writers
def test_tensors_and_builtins_come_back_unchanged(write, tmp_path):
    plain = {"step": 3, 0: [None, 1.5, "é", b"\xff", (1, 2), {4}], "size": torch.Size([2])}
    tensors = {"half": torch.rand(2, 3).bfloat16().T, "count": torch.tensor(7)}
    write(plain | {"tensors": tensors}, tmp_path / "weights")
    content = read_file(tmp_path / "weights")
    torch.testing.assert_close(content.pop("tensors"), tensors, rtol=0, atol=0)
    assert content == plain


class Steps(list):
    pass


@writers
def test_harmless_foreign_objects_open(write, tmp_path):
    content = {
        "args": argparse.Namespace(lr=0.5, device=torch.device("cpu"), dtype=torch.float16),
        "meters": defaultdict(list, loss=Steps([1, 2])),
        "best": np.float64(0.25),
        "array": np.arange(4, dtype=np.float32),
    }
    write(content, tmp_path / "weights")
    content = read_file(tmp_path / "weights")
    assert content["best"] == 0.25
    assert content["array"].tolist() == [0, 1, 2, 3]
    assert not isinstance(content["args"], argparse.Namespace)


def test_python_2_pickle_of_numpy_1_opens(tmp_path):
    (tmp_path / "old.pkl").write_bytes(
        b"\x80\x02}U\x01wcnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01\x85cnumpy\ndtype\nU\x02f4K\x00K\x01\x87R(K\x03U\x01<NNNJ\xff\xff\xff\xff"
        b"J\xff\xff\xff\xffK\x00tb\x89U\x04\x00\x00\xc0\xbftbs."
    )
    assert read_file(tmp_path / "old.pkl")["w"].tolist() == [-1.5]


@pytest.mark.parametrize("write", [*WRITERS.values(), safetensors.torch.save_file])
def test_a_file_cut_anywhere_is_refused_by_name(write, tmp_path):
    path = tmp_path / "cut.pth"
    write({"weight": torch.ones(100)}, path)
    whole = path.read_bytes()
    for length in random.Random(0).sample(range(len(whole) - 1), 25):
        path.write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"cut\.pth.*: \w"):
            read_file(path)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (tarfile.TarInfo("storages").tobuf(), "tar archive"),
        (b"MODEL:\n  WEIGHTS: x\n", "not a PyTorch, safetensors or pickle file"),
    ],
    ids=["empty", "html", "lfs", "tar", "yaml"],
)
def test_other_files_are_named_for_what_they_are(data, cause, tmp_path):
    (tmp_path / "weights.pth").write_bytes(data)
    with pytest.raises(UserError, match=cause):
        read_file(tmp_path / "weights.pth")


def test_torchscript_is_refused(tmp_path):
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save(str(tmp_path / "model.pt"))
    with pytest.raises(UserError, match="TorchScript"):
        read_file(tmp_path / "model.pt")
