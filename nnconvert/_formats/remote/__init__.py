"""Models on the Hugging Face Hub or on a web server. Only an address that the user gave leads here."""

import re

from nnconvert._errors import blaming
from nnconvert._formats.remote.site import Site
from nnconvert._formats.remote.source import RemoteSource
from nnconvert._model.address import Address

# What may be a page of the Hub, or of a mirror of it. Other addresses are spared the import of its client.
_HUB_PAGE = re.compile(r"https://(huggingface|hf)\.co/|.*/(resolve|blob|tree)/")


def open_address(address: Address) -> RemoteSource:
    site: Site | None = None
    with blaming(address):
        if address.parts[0] == "hf:" or _HUB_PAGE.match(str(address)):
            from nnconvert._formats.remote.hub import repository_at

            site = repository_at(address)
        site = site or Site.at(address)
    return RemoteSource(site, site.typed_name, address)
