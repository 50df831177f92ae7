"""What `fabricctl build-pyverbs` refuses. tests/guest/test_suites.py builds one, and uses it."""

import functools
import http.server
import shutil
import threading

import pytest
from click.testing import CliRunner

from fabricctl.main import main


@pytest.fixture
def served(tmp_path, monkeypatch):
    """The URL of the current folder, which has a page and a tarball of something else."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/page").write_text("<html>")
    shutil.make_archive("other", "gztar", base_dir="other")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("none", "there is no none"),
        ("other", "other is not rdma-core's source"),
        ("other/page", "cannot unpack other/page"),
        ("{}/other.tar.gz", "other.tar.gz is not rdma-core's source"),
        ("{}/none", "404"),
    ],
)
def test_a_bad_source_is_named_and_leaves_the_last_build_in_use(tmp_path, served, source, cause):
    (last := tmp_path / "site/pyverbs-build-last/pyverbs").mkdir(parents=True)
    (link := tmp_path / "site/pyverbs").symlink_to(last)
    (other := tmp_path / "site/pyverbs-build-running").mkdir()
    result = CliRunner().invoke(main, ["build-pyverbs", source.format(served), "--target", "site"])
    assert result.exit_code == 1 and cause in result.stderr
    assert sorted(link.parent.iterdir()) == [link, last.parent, other] and link.is_dir()


def test_a_pyverbs_that_something_else_installed_is_not_replaced(tmp_path):
    (tmp_path / "pyverbs").mkdir()
    result = CliRunner().invoke(main, ["build-pyverbs", str(tmp_path), "--target", str(tmp_path)])
    assert result.exit_code == 1 and "Uninstall that pyverbs first" in result.stderr
