"""What the labels mean beside a single score column."""

import pytest

from monai_conformal import InputError
from monai_conformal.tasks import as_policy
from monai_conformal.tasks.class_inputs import labels_by_name, task_classes


def read(scored, labels):
    policy = as_policy({"alpha": 0.1})
    classes = task_classes([scored], policy, labels)
    return [classes[at] for at in labels_by_name(labels, [scored], classes, policy, "row {}".format)]


@pytest.mark.parametrize(
    ("scored", "labels"), [("2", "1 2"), ("1", "1 2"), ("-1", "1 -1"), ("1", "1 -1"), ("mel", "mel none")]
)
def test_two_names_are_the_two_classes(scored, labels):
    assert read(scored, labels.split()) == labels.split()


@pytest.mark.parametrize(("scored", "labels"), [("2", "1 0"), ("2", "2 0"), ("mel", "1 0"), ("mel", "yes no")])
def test_labels_may_say_whether_a_case_has_the_class(scored, labels):
    assert read(scored, labels.split()) == [scored, f"no_{scored}"]


@pytest.mark.parametrize(("scored", "labels"), [("2", "0 2 1"), ("mel", "mel NA"), ("mel", "1 unknown"), ("1", "1 ?")])
def test_a_third_grade_or_a_gap_is_refused(scored, labels):
    with pytest.raises(InputError, match="the label is") as refusal:
        read(scored, labels.split())
    assert repr(labels.split()[-1]) in str(refusal.value)
