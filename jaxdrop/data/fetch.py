"""The child process of a download: `fetch.py FOLDER ROW...`, with rows of TFDS's checksum table."""

import os
import sys
from pathlib import Path


def fetch(folder: Path, rows: list[list[str]]) -> None:
    from tensorflow_datasets.core import download
    from tensorflow_datasets.core.download import checksums, downloader

    downloader.MAX_RETRIES = 2  # TFDS's own 10 take minutes to give up.
    pinned = {
        url: checksums.UrlInfo(size=int(size), checksum=sha256, filename=filename)
        for url, size, sha256, filename in rows
    }
    manager = download.DownloadManager(
        download_dir=folder / "partial", url_infos=pinned, force_checksums_validation=True
    )
    for filename, path in manager.download({row[3]: row[0] for row in rows}).items():
        Path(path).replace(folder / filename)


if __name__ == "__main__":
    try:
        fetch(Path(sys.argv[1]), [row.split("\t") for row in sys.argv[2:]])
    except Exception as error:
        wrong = "Checksum" in type(error).__name__
        print("a file arrived with the wrong checksum." if wrong else str(error)[:300], flush=True)
        os._exit(1)  # Without waiting for the other files' threads.
