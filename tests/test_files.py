import csv

import pytest

from repadapter_d2 import UserError
from repadapter_d2.utils.files import whole_folder
from repadapter_d2.utils.tables import write_csv


@pytest.fixture(params=["new", "empty"])
def output(request, tmp_path):
    if request.param == "empty":
        (tmp_path / "out").mkdir()
    return tmp_path / "out"


def files_under(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def test_a_failure_leaves_no_file(output):
    with pytest.raises(KeyboardInterrupt), whole_folder(output) as partial:
        (partial / "half").touch()
        raise KeyboardInterrupt
    assert files_under(output.parent) == []


def test_what_a_kill_left_neither_blocks_the_next_try_nor_ends_up_in_it(output):
    killed = whole_folder(output)
    (killed.__enter__() / "half").touch()
    with whole_folder(output) as partial:
        (partial / "whole").touch()
        assert not (output / "whole").exists()
    assert files_under(output.parent) == ["out/whole"]


def test_a_folder_with_a_file_is_refused(tmp_path):
    (tmp_path / "mine").touch()
    with pytest.raises(UserError, match="not an empty folder"), whole_folder(tmp_path):
        pass


def test_names_in_a_table_stay_text_and_numbers_stay_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ["file", "=螺"], [["@a,\n.jpg", -1.5], ["-b", 2]])
    assert (tmp_path / "t.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig", newline="") as file:
        assert list(csv.reader(file)) == [["file", "'=螺"], ["'@a,\n.jpg", "-1.5"], ["'-b", "2"]]
