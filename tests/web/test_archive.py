"""What a real archive holds once a report has been signed."""

from io import BytesIO

from pydicom import dcmread

from monai_conformal.node.config import read_config
from monai_conformal.node.service import running_node
from monai_conformal.node.store.schema import deliveries, studies
from monai_conformal.reports.formats.sr_reader import read_sr
from monai_conformal.web.server import dashboard
from tests.images import save
from tests.node.orthanc import documented, orthanc
from tests.node.peers import eventually, free_port, rows
from tests.web.rig import CLEAR, Client, study


def test_orthanc_holds_a_verified_report_and_the_one_that_it_replaces(tmp_path, entry, scorers, users):
    dicom_port, http_port = free_port(), free_port()
    (tmp_path / "node.yaml").write_text(
        f"listen: {{port: 0}}\nquiet_seconds: 0.2\nmodels: [{entry}]\nweb: {{users: {users}, port: 0}}\n"
        + documented("yaml")[0].replace("4242", str(dicom_port))
    )
    config, image = read_config(tmp_path / "node.yaml"), save(study(CLEAR), tmp_path / "image.dcm")
    with (
        running_node(config, scorers) as node,
        orthanc(tmp_path / "orthanc", dicom_port, http_port, node.port) as pacs,
        dashboard(config, config.web, node.ledger) as address,
        Client(base_url=address, trust_env=False, timeout=60) as jane,
    ):
        held_study = pacs.post("/instances", content=image.read_bytes()).json()["ParentStudy"]
        eventually(lambda: rows(node.ledger, deliveries, "state") == [("sent",)] * 2)
        eventually(lambda: rows(node.ledger, studies, "state") == [("done",)])
        jane.log_in("jane")
        sign = jane.form("/studies/1", "/review")
        assert sign(verdict="approve", findings="keep", urgency="none", text="Lungs clear.").status_code == 303
        eventually(lambda: rows(node.ledger, deliveries, "state") == [("sent",)] * 4)
        instances = pacs.get(f"/studies/{held_study}/instances").json()
        held = [dcmread(BytesIO(pacs.get(f"/instances/{one['ID']}/file").content)) for one in instances]
    first, signed = sorted((one for one in held if one.Modality == "SR"), key=lambda sr: sr.VerificationFlag)
    assert len(held) == 5  # the image, and a picture with each report
    assert (first.VerificationFlag, signed.VerificationFlag) == ("UNVERIFIED", "VERIFIED")
    assert read_sr(signed)["replaces"] == first.SOPInstanceUID
    assert read_sr(signed)["verification"]["text"] == "Lungs clear."
