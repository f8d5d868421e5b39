"""Images behind http(s) URLs. Each is fetched once, and kept."""

import time
from pathlib import Path

import requests

from vlgraft.data.limits import MAX_ROW_BYTES
from vlgraft.data.storage.files import cache_path, writing_whole

SECONDS_OF_SILENCE = 15
SECONDS_IN_ALL = 120


def download_url(url: str, downloads: Path) -> Path:
    """Raises OSError with a reason that leaves the URL out, as its query may hold a secret."""
    path = cache_path(downloads, url.encode())
    if path.exists():
        return path
    deadline = time.monotonic() + SECONDS_IN_ALL
    try:
        with requests.get(url, stream=True, timeout=SECONDS_OF_SILENCE) as response:
            if not response.ok:
                raise OSError(f"the server answers {response.status_code}")
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise OSError("the server sends a web page")  # Not kept: it may be an outage's.
            with writing_whole(path) as file:
                for block in response.iter_content(2**16):
                    file.write(block)
                    if file.tell() > MAX_ROW_BYTES or time.monotonic() > deadline:
                        raise OSError(f"it takes over {MAX_ROW_BYTES:,} bytes or two minutes")
    except (requests.RequestException, ValueError) as error:
        raise OSError(f"the request fails ({type(error).__name__})") from None
    return path
