import numpy as np
import pytest
from PIL import ImageColor

from monai_conformal.reports.formats.contours import key_slices, sections
from monai_conformal.reports.formats.picture import draw_report
from monai_conformal.reports.segments import Segment, colour_of
from tests.images import radiograph
from tests.reports.masks import OWN, POSSIBLE, case, report, segmenting
from tests.volumes import ct_series, phantom


def spot(values):
    """The phantom's dense spot as the first structure, with a possible mask around it."""
    logits = np.full((2, *values.shape), -9.0)
    near = np.any([np.roll(values > 500, step, axis) for step in (-2, 2) for axis in (-1, -2)], axis=0)
    logits[0][near], logits[0][values > 500] = POSSIBLE, OWN
    return logits


def drawn(datasets, values, folder, **more):
    [section] = sections(case(datasets, spot(values), folder, **more), [240])
    return np.asarray(section.picture)


def line(picture):
    return (picture == ImageColor.getrgb(colour_of(0))).all(axis=2)


def test_a_slice_looks_the_same_however_it_is_stored(tmp_path):
    values = phantom()[3]
    stored = [
        (values, {}),
        (values[::-1, ::-1], {"orientation": (-1, 0, 0, 0, -1, 0)}),
        (values[:, ::-1], {"orientation": (-1, 0, 0, 0, 1, 0)}),
        (values.T, {"orientation": (0, 1, 0, 1, 0, 0), "PixelSpacing": [0.75, 0.5]}),
    ]
    plain, *others = (drawn(ct_series([plane], **geometry), plane, tmp_path) for plane, geometry in stored)
    for other in others:
        np.testing.assert_array_equal(other, plain)
    assert (np.argwhere(line(plain)).mean(axis=0) > (60, 120)).tolist() == [False, True]


def test_the_contours_lie_on_the_structure_in_its_true_proportions(tmp_path):
    values = phantom()[3]
    source = radiograph(values + 1024, PixelSpacing=[0.5, 0.75])
    both, own = (drawn([source], values, tmp_path, sex=sex) for sex in "FM")
    assert own.shape == (120, 240, 3)
    rows, columns = np.nonzero(values > 500)
    corners = np.argwhere(line(own))
    assert corners.min(axis=0).tolist() == pytest.approx([rows.min() * 5, columns.min() * 7.5], abs=1)
    assert corners.max(axis=0).tolist() == pytest.approx([rows.max() * 5 + 4, columns.max() * 7.5 + 7], abs=1)
    assert (line(both) >= line(own)).all()
    assert (np.argwhere(line(both)).min(axis=0) < corners.min(axis=0) - 8).all()


def test_a_caption_also_gives_the_number_by_which_a_viewer_knows_the_slice(tmp_path):
    datasets, logits = ct_series(), np.full((2, 6, 24, 32), -9.0)
    logits[0, 1, 5:9, 5:9] = OWN
    for number, dataset in enumerate(reversed(datasets), 1):
        dataset.InstanceNumber = number
    assert [one.caption for one in sections(case(datasets, logits, tmp_path), [99] * 3)] == ["slice 2 of 6 (image 5)"]


def segment(structure, areas, is_possible=False):
    return Segment(structure, is_possible, {index: np.ones(area, np.uint8) for index, area in areas.items()})


def test_the_slices_show_each_structure_and_where_the_possible_mask_adds_most():
    large, small = {index: 20 - abs(index - 10) for index in range(3, 18)}, {40: 1}
    possible = large | {30: 9}
    chosen = key_slices([segment(0, large), segment(1, small), segment(0, possible, True)], 50, 7)
    assert sorted(chosen) == [10, 30, 40]
    assert key_slices([segment(0, {})], 50, 7) == [25]
    assert len(key_slices([segment(place, {place: 1}) for place in range(13)], 50, 7)) == 7


def test_the_picture_names_each_structure_by_its_colour_and_survives_lost_files(tmp_path):
    fitted = segmenting(names=tuple(f"organ {number}" for number in range(13)))
    logits = np.full((13, 6, 24, 32), -9.0)
    for place in range(13):
        logits[place, place % 6, 4:20, 2 * place : 2 * place + 2] = OWN
    one = case(ct_series(), logits, tmp_path, fitted)
    wanted = {ImageColor.getrgb(colour_of(place)) for place in range(13)}
    counts = {colour: count for count, colour in draw_report(report(one, fitted=fitted)).getcolors(2**24)}
    assert len(wanted) == 13
    assert min(counts[colour] for colour in wanted) > 300  # more than its line in the legend
    for source in one.sources:
        source.file.unlink()
    assert draw_report(report(one, fitted=fitted)).width == 1280
