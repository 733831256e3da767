"""Input from the web: a user's URL, and the benchmarks that are known by name."""

import os
import tarfile
import tempfile
from pathlib import Path

from platformdirs import user_cache_dir

from distkge.data.dataset import SPLITS
from distkge.importing.options import without_secrets
from distkge.importing.readers.files import File
from distkge.support.console import progress, say
from distkge.support.errors import UserError
from distkge.support.storage import Location

ORIGIN = (
    "https://raw.githubusercontent.com/TimDettmers/ConvE/f3c0eb286025410fa5b4c04696c918264163d0ca"
)
BENCHMARKS = {
    "fb15k-237": (
        "FB15k-237.tar.gz",
        "311df7930f842a02979eaa7a802484a6afe62303c07f915f1e6edbc30cbe05e8",
    ),
    "wn18rr": ("WN18RR.tar.gz", "1eb9152f804c140d163462c0d49f65e5a0b30ab5fbb375c5e3353c11a6249060"),
    "umls": ("umls.tar.gz", "26223aa91f0ec8db2324e0f489b9a4425e04d1d0df72ce5cfd62af4b91aee6fd"),
}


def download(url: str, scratch: str) -> File:
    """Fetch a URL once: many servers cannot seek, and the input is read twice."""
    name = without_secrets(url)
    copy = Location.of(tempfile.mkdtemp(dir=scratch)) / "download"
    _fetch(url, name, copy, "check the address")
    return File(copy, name)


def unpack_benchmark(name: str, scratch: str) -> dict[str, File]:
    """The splits of a benchmark, from its archive in the user's cache."""
    file, checksum = BENCHMARKS[name]
    archive = Location.of(os.environ.get("DISTKGE_CACHE") or user_cache_dir("distkge")) / file
    if not archive.exists() or archive.describe()["sha256"] != checksum:
        url = f"{os.environ.get('DISTKGE_MIRROR', ORIGIN).rstrip('/')}/{file}"
        say(f"Downloading {name} to {archive}")
        _fetch(url, url, archive, f"with no network, put a copy at {archive}")
        if archive.describe()["sha256"] != checksum:
            archive.remove()
            raise UserError(f"{url} does not have the expected SHA-256 checksum; try again later")
    files = {}
    with archive.open() as source, tarfile.open(fileobj=source) as members:
        for member in members:
            split = Path(member.name).name.removesuffix(".txt")
            if split in SPLITS and (content := members.extractfile(member)):
                files[split] = File(Location.of(scratch) / split, f"{name}/{split}.txt")
                files[split].place.write(content.read())
    return files


def _fetch(url: str, name: str, target: Location, fix: str) -> None:
    import aiohttp
    from fsspec.callbacks import Callback
    from fsspec.implementations.http import HTTPFileSystem

    # No limit on the whole of a large download, only on silence. Proxies come from the environment.
    timeout = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
    web = HTTPFileSystem(client_kwargs={"timeout": timeout, "trust_env": True})
    try:
        with target.create() as file, progress("Downloading", None, "B") as advance:
            callback = Callback()
            callback.relative_update = advance
            web.get_file(url, file, callback=callback)
    except (OSError, ValueError, aiohttp.ClientError) as error:
        cause = "not found" if isinstance(error, FileNotFoundError) else type(error).__name__
        if isinstance(error, aiohttp.ClientResponseError):
            cause = f"HTTP status {error.status}"
        raise UserError(f"cannot download {name} ({cause}); {fix}") from error
