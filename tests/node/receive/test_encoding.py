import io
import random

import pytest
from pydicom import uid
from pydicom.filewriter import write_file_meta_info
from pynetdicom.dimse_messages import C_STORE_RSP
from pynetdicom.dimse_primitives import C_STORE
from pynetdicom.dsutils import create_file_meta, encode

from monai_conformal.node.receive.encoding import file_start, store_response


@pytest.mark.filterwarnings("ignore:Invalid value")
def test_the_bytes_are_those_that_the_libraries_write():
    draw = random.Random(0)
    for _ in range(50):
        sop_class, instance = ("1." + "".join(draw.choices("123./xé", k=draw.randint(1, 62))) for _ in range(2))
        syntax = draw.choice(uid.AllTransferSyntaxes)
        file = io.BytesIO()
        write_file_meta_info(
            file, create_file_meta(sop_class_uid=sop_class, sop_instance_uid=instance, transfer_syntax=syntax)
        )
        assert file_start(sop_class, instance, syntax) == bytes(128) + b"DICM" + file.getvalue()

        answer, message = C_STORE(), C_STORE_RSP()
        answer.AffectedSOPClassUID, answer.AffectedSOPInstanceUID = sop_class, instance
        answer.MessageIDBeingRespondedTo, answer.Status = draw.choice([0, 7, 65535]), draw.choice([0, 0xA700, 0xC000])
        answer.ErrorComment = draw.choice([None, "odd", "even"])
        message.primitive_to_message(answer)
        assert store_response(answer) == encode(message.command_set, True, True)
