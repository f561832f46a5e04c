"""Debian's Orthanc, configured as docs/node.md says."""

import json
import re
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import httpx2

from tests.needs import missing, program
from tests.node.peers import eventually

PLUGIN = Path("/usr/share/orthanc/plugins/libOrthancDicomWeb.so")
USER, PASSWORD = "conformal", "correct horse"


def documented(language):
    page = (Path(__file__).resolve().parents[2] / "docs/node.md").read_text(encoding="utf-8")
    section = page.partition("### Orthanc")[2].partition("\n#")[0]
    return re.findall(rf"```{language}\n(.*?)```", section, re.DOTALL)


@contextmanager
def orthanc(folder, dicom_port, http_port, node_port):
    """Yields a client of its REST API. It can't bind one address, so it is told to serve loopback callers only."""
    config = json.loads(documented("json")[0].replace("11112", str(node_port))) | {
        "DicomPort": dicom_port,
        "HttpPort": http_port,
        "StableAge": 1,
        "Plugins": [str(PLUGIN) if PLUGIN.exists() else missing("orthanc-dicomweb")],
        "RegisteredUsers": {USER: PASSWORD},
        "AuthenticationEnabled": True,
        "RemoteAccessAllowed": False,
        "DicomAlwaysAllowEcho": False,
        "DicomAlwaysAllowStore": False,
        "DicomCheckModalityHost": True,
    }
    folder.mkdir()
    (folder / "orthanc.json").write_text(json.dumps(config))
    (folder / "route.lua").write_text(documented("lua")[0])

    def is_up():
        assert process.poll() is None, (folder / "log").read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", http_port)) == 0

    with (
        (folder / "log").open("w") as log,
        subprocess.Popen([program("Orthanc"), folder / "orthanc.json"], stderr=log, cwd=folder) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{http_port}", auth=(USER, PASSWORD), trust_env=False) as client,
    ):
        try:
            eventually(is_up)
            yield client
        finally:
            process.kill()
