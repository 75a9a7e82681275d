"""Where CIFAR is downloaded from: its authors' site, else Hugging Face."""

import io
import logging
import os
from pathlib import PurePath

from windtunnel.config.errors import BadInput, WindtunnelError
from windtunnel.data.canonical import Source
from windtunnel.data.cifar import Cifar
from windtunnel.data.decode import from_archive, from_memory
from windtunnel.data.transfer import Failed, fetch, shown

log = logging.getLogger(__name__)
AUTHORS = "https://www.cs.toronto.edu/~kriz"
HUGGING_FACE = "https://huggingface.co"


def download(cifar: Cifar) -> Source:
    authors, hub = _address("WINDTUNNEL_CIFAR_URL", AUTHORS), _address("HF_ENDPOINT", HUGGING_FACE)
    try:
        return _from_authors(cifar, authors)
    except Failed as error:
        first = f"{shown(authors)}: {error}"
        log.info("No %s from %s. Trying the second source.", cifar.title, first)
    try:
        return _from_hub(cifar, hub)
    except Failed as error:
        raise WindtunnelError(
            f"Could not download {cifar.title}.\n  {first}.\n  {shown(hub)}: {error}.\n"
            f"Try again later, or get {AUTHORS}/{cifar.archive[0]} on another machine and set data.path "
            "to it. WINDTUNNEL_CIFAR_URL and HF_ENDPOINT can name mirrors."
        ) from error


def _address(variable: str, default: str) -> str:
    address = os.environ.get(variable, "").strip() or default
    if not address.lower().startswith(("http://", "https://")):
        raise BadInput(
            f"{variable} is {shown(address)!r}, but must start with http:// or https://. "
            "For a copy on disk, set data.path."
        )
    return address.rstrip("/")


def _from_authors(cifar: Cifar, address: str) -> Source:
    file, sha256 = cifar.archive
    return from_archive(io.BytesIO(fetch(f"{address}/{file}", sha256)), PurePath(file), cifar.name)


def _from_hub(cifar: Cifar, address: str) -> Source:
    files = {
        PurePath(file): fetch(f"{address}/{cifar.repository}/{file}", sha256) for file, sha256 in cifar.parquet.items()
    }
    return from_memory(files, PurePath(cifar.repository), cifar.name)
