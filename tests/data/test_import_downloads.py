"""URLs and benchmarks by name, from a server on loopback."""

import gzip
import hashlib
import http.server
import io
import tarfile
import threading

import pytest
from imported import rows

from distkge.importing import downloads
from distkge.support.errors import UserError


@pytest.fixture
def server(monkeypatch):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            site.requests.append(self.path)
            if (content := site.files.get(self.path)) is None:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", len(content) + site.missing_bytes)
            self.end_headers()
            self.wfile.write(content)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as site:
        site.files, site.requests, site.missing_bytes = {}, [], 0
        site.url = f"http://127.0.0.1:{site.server_port}"
        threading.Thread(target=site.serve_forever, args=(0.01,), daemon=True).start()
        yield site
        site.shutdown()


@pytest.fixture
def cached(server, monkeypatch, tmp_path):
    """Serves a small `umls`, and gives the path that it is cached at."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as members:
        for name, tail in [("./train", "b"), ("./valid", "c"), ("./test", "d"), ("../other", "e")]:
            member = tarfile.TarInfo(f"{name}.txt")
            member.size = 7
            members.addfile(member, io.BytesIO(f"a\tr\t{tail}\r\n".encode()))
    server.files["/umls.tar.gz"] = archive.getvalue()
    checksum = hashlib.sha256(archive.getvalue()).hexdigest()
    monkeypatch.setitem(downloads.BENCHMARKS, "umls", ("umls.tar.gz", checksum))
    monkeypatch.setenv("DISTKGE_MIRROR", server.url)
    monkeypatch.setenv("DISTKGE_CACHE", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "cache/umls.tar.gz"


def test_a_benchmark_is_downloaded_once(load, server, cached):
    for name in ("umls", "UMLS"):
        dataset = load(name)
        assert (rows(dataset), rows(dataset, "test")) == ([("a", "r", "b")], [("a", "r", "d")])
    assert len(server.requests) == 1
    cached.write_bytes(b"damaged")
    assert load("umls").fingerprint == dataset.fingerprint


def test_a_wrong_checksum_is_refused_and_not_cached(load, server, cached):
    server.files["/umls.tar.gz"] += b"\0"
    with pytest.raises(UserError, match="SHA-256"):
        load("umls")
    assert not list(cached.parent.iterdir())


def test_a_url(load, server):
    server.files["/kg.tsv.gz?token=secret"] = gzip.compress(b"a\tr\tb\n")
    assert rows(load(f"{server.url}/kg.tsv.gz?token=secret")) == [("a", "r", "b")]
    with pytest.raises(UserError, match=r"other.tsv \(not found\)") as caught:
        load(f"{server.url}/other.tsv?token=secret")
    assert "secret" not in str(caught.value)


def test_a_broken_download_is_not_imported(load, server):
    server.files["/kg.tsv"], server.missing_bytes = b"a\tr\tb\n", 100
    with pytest.raises(UserError, match="cannot download"):
        load(f"{server.url}/kg.tsv")


def test_the_secrets_of_a_url_are_not_stored(load, server):
    server.files["/test.tsv?token=secret"] = b"a\tr\tc\n"
    url = server.url.replace("//", "//me:secret@") + "/test.tsv?token=secret"
    dataset = load([("a", "r", "b"), ("b", "r", "c")], test=url)
    assert dataset.sizes["test"] == 1
    assert dataset.manifest["options"]["test"] == f"{server.url}/test.tsv"
