import io

from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import dcmwrite

from monai_conformal.reports.formats.items import CHARACTER_SET, encoded_item, set_sequence
from monai_conformal.reports.values import item

LEAVES = st.fixed_dictionaries(
    {},
    optional={
        "TextValue": st.text(max_size=9),
        "FloatingPointValue": st.sampled_from([0.0, -0.0, 1, 1.5]),
        "UID": st.sampled_from(["1.2", "1.23", "not.valid"]),
    },
)
TREES = st.recursive(
    LEAVES,
    lambda trees: st.builds(lambda own, below: {"ContentSequence": below} | own, LEAVES, st.lists(trees, max_size=3)),
    max_leaves=6,
)


def built(tree, make):
    below = (
        {"ContentSequence": [built(one, make) for one in tree["ContentSequence"]]} if "ContentSequence" in tree else {}
    )
    return make(**tree | below)


def written(dataset):
    dcmwrite(file := io.BytesIO(), dataset, implicit_vr=False, little_endian=True)
    return file.getvalue()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(TREES)
def test_the_bytes_are_those_that_pydicom_writes(tree):
    ours = item(SpecificCharacterSet=CHARACTER_SET)
    set_sequence(ours, "ContentSequence", [built(tree, encoded_item)])
    assert written(ours) == written(item(SpecificCharacterSet=CHARACTER_SET, ContentSequence=[built(tree, item)]))
