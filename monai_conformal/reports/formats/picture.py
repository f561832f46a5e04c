"""A report as a Secondary Capture image, for viewers that show no structured reports."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from math import ceil, sqrt

import numpy as np
from PIL import Image, ImageDraw
from pydicom import Dataset

from monai_conformal.dicom.header import text_of
from monai_conformal.dicom.pixels import as_picture, load_preview, stretched
from monai_conformal.dicom.selection import NOUNS
from monai_conformal.dicom.slices import frame_count, stack_slices
from monai_conformal.dicom.volumes import real_values
from monai_conformal.errors import InputError
from monai_conformal.notes import Note
from monai_conformal.reports.formats import codes
from monai_conformal.reports.formats.contours import sections, swatch
from monai_conformal.reports.formats.fonts import line_height, paragraph
from monai_conformal.reports.formats.instance import new_instance
from monai_conformal.reports.formats.layout import Block, Lettering, Panel, painted
from monai_conformal.reports.formats.scale import draw_scale
from monai_conformal.reports.header import request_attributes
from monai_conformal.reports.report import Report, ReportedDraft, ReportedImage, Source
from monai_conformal.reports.segments import colour_of
from monai_conformal.reports.text import STATES
from monai_conformal.reports.values import coded, fill, reference, source_instance, text_lines

MOST_IMAGES = 9

_WIDTH, _MARGIN, _IMAGES = 1280, 28, 600
_FULL = _WIDTH - 2 * _MARGIN
_SIDE = _FULL - _IMAGES - _MARGIN
_GAP = 8
_HALF = (_IMAGES - _GAP) // 2
_MOST_SLICES = 7
_MOST_LINES = 6  # a longer list is run together
_MOST_DRAFT_LINES = 60

_RGB = {
    "SamplesPerPixel": 3,
    "PhotometricInterpretation": "RGB",
    "PlanarConfiguration": 0,
    "BitsAllocated": 8,
    "BitsStored": 8,
    "HighBit": 7,
    "PixelRepresentation": 0,
}
_PAGE, _WHITE, _GREY, _AMBER = "#14171c", "#f5f6f8", "#b4bbc6", "#ffcf5c"
# Fill and ink. Each state also has its word and its sign, and they differ in brightness on a grey monitor.
_CARDS = {
    "ruled_in": ("#ffd9d2", "#8a1406"),
    "undetermined": ("#3a3422", _AMBER),
    "ruled_out": ("#1c2a33", "#8fd0f2"),
}


def secondary_capture(report: Report) -> Dataset:
    """The picture, ready to save or send."""
    dataset, headers = new_instance(report, "picture", "OT"), report.headers
    sources = [reference(source) for source in dict.fromkeys(map(source_instance, headers))]
    for source in sources:
        source.PurposeOfReferenceCodeSequence = coded(codes.SOURCE_IMAGE)
    fill(
        dataset,
        ImageType=["DERIVED", "SECONDARY"],
        ConversionType="WSD",
        Laterality="",
        PatientOrientation="",
        SourceImageSequence=sources,
    )
    if requests := request_attributes(headers[0]):
        dataset.RequestAttributesSequence = requests
    # We draw nothing that identifies the patient, but the source's pixels may.
    burned_in = {text_of(header, "BurnedInAnnotation") for header in headers}
    if "YES" in burned_in or burned_in == {"NO"}:
        dataset.BurnedInAnnotation = "YES" if "YES" in burned_in else "NO"
    if any(text_of(header, "LossyImageCompression") == "01" for header in headers):
        dataset.LossyImageCompression = "01"
    if report.replaces:
        replaced = reference(report.replaces.instances["sr"])
        replaced.PurposeOfReferenceCodeSequence = coded(codes.REPLACED_REPORT)
        dataset.ReferencedInstanceSequence = [replaced]
        dataset.ReferencedImageSequence = [reference(report.replaces.instances["picture"])]
    page = draw_report(report)
    dataset.add_new("PixelData", "OB", page.tobytes())  # set_pixel_data would copy it and search it for its range
    return fill(dataset, Rows=page.height, Columns=page.width, **_RGB)


def draw_report(report: Report) -> Image.Image:
    wording = report.wording
    left, right = _left(report), _stacked(list(_result(report)), 12)
    body = Panel(_FULL, max(left.height, right.height), _PAGE, [(left, 0, 0), (right, _FULL - _SIDE, 0)])
    head = [_text(f"AI report: {report.model.name}", 28, _FULL), _text(report.status, 18, _FULL, _GREY)]
    head += [_text(line, 18, _FULL, _AMBER) for line in (wording.notice, wording.replacement) if line]
    draft = [_draft(report.draft)] if report.draft else []
    if verified := report.verification:
        heading = _text("THE MODEL'S FINDINGS, NOT VERIFIED", 18, _FULL, _GREY)
        unverified = [heading] if report.calibration.policy.has_outputs else []
        body = _stacked([_quoted("VERIFIED TEXT", verified.text, verified.origin), *unverified, body], 14)
    return painted(_stacked([_stacked(head, 2), body, *draft, _stacked(list(_small_print(report)), 6)], 18, _MARGIN))


def _result(report: Report) -> Iterator[Block]:
    wording = report.wording
    if report.decision.confidence == "non_diagnostic":
        yield _card("undetermined", "NON-DIAGNOSTIC", ["Nothing is ruled in or out"])
    for state, titles in wording.findings.items():
        yield _card(state, STATES[state].upper(), titles, wording.caveats.get(state, ()))
    if wording.set_heading:
        yield _section(wording.set_heading, _set_lines(report))
    if wording.has_confidence:
        yield _section("Confidence", [_text(wording.confidence, 24, _SIDE)])
    if wording.notes:
        yield _section("Notes", [_stacked([_text(note, 18, _SIDE, _AMBER) for note in wording.notes], 8)])


def _set_lines(report: Report) -> list[Block]:
    lines = report.wording.set_lines
    if report.images[0].decision.structures:  # sizes are hard to find in a list that is run together
        return [_stacked([_text(line, 22 if len(lines) <= _MOST_LINES else 18, _SIDE) for line in lines], 8)]
    scales = [draw_scale(one, _SIDE, _PAGE, _WHITE, _AMBER) for one in report.observations.measurements]
    return [*_listed(lines, 24, _SIDE), *scales]


def _draft(draft: ReportedDraft) -> Block:
    if draft.text is None:
        return _text(draft.status, 18, _FULL, _AMBER)
    return _quoted(draft.status, draft.text, draft.promise)


def _quoted(heading: str, text: str, footing: str) -> Block:
    padding, fill = 16, "#232831"
    width = _FULL - 2 * padding
    written = [line for line in text_lines(text) if line.strip()]
    written = written if len(written) <= _MOST_DRAFT_LINES else [" ".join(written)]
    lines = _stacked([_text(line, 22, width, fill=fill) for line in written], fill=fill)
    parts: list[Block] = [_text(heading, 18, width, _AMBER, fill), lines, _text(footing, 16, width, _GREY, fill)]
    return _stacked(parts, 10, padding, fill)


def _small_print(report: Report) -> Iterator[Block]:
    wording = report.wording
    yield Image.new("RGB", (_FULL, 1), "#3d444f")
    for promise in wording.promises:
        yield _text(promise.heading, 20, _FULL)
        yield _stacked([_text(sentence, 16, _FULL, _GREY) for sentence in promise.sentences])
    if wording.condition:
        yield _text(wording.condition, 16, _FULL, _GREY)
    yield _text(wording.provenance, 14, _FULL, _GREY)
    if report.draft:
        yield _text(report.draft.provenance, 14, _FULL, _GREY)
    if report.replaces:
        yield _text(Note("replaced_sr", uid=report.replaces.instances["sr"].sop_instance_uid), 14, _FULL, _GREY)


def _card(state: str, heading: str, titles: Sequence[str], caveats: Sequence[str] = ()) -> Block:
    fill, ink = _CARDS[state]
    indent, padding = 76, 12
    width = _SIDE - indent - padding
    plain = _PAGE if state == "ruled_in" else _WHITE
    listed = _stacked([_text(heading, 20, width, ink, fill), *_listed(titles, 28, width, plain, fill)], fill=fill)
    warning = [_text(line, 20, width, ink, fill) for line in caveats[:1]]
    words = _stacked([listed, *warning, *(_text(line, 18, width, plain, fill) for line in caveats[1:])], 4, fill=fill)
    card = Image.new("RGB", (_SIDE, words.height + 2 * padding), _PAGE)
    ImageDraw.Draw(card).rounded_rectangle((0, 0, card.width - 1, card.height - 1), 8, fill)
    card.paste(painted(words), (indent, padding))
    card.paste(ink, (16, padding + 10), _sign(state))
    return card


@cache
def _sign(state: str) -> Image.Image:
    """A triangle with "!", a ring with "?" or a square with a minus, drawn large and reduced for smooth edges."""
    mask = Image.new("L", (176, 176))
    draw = ImageDraw.Draw(mask)
    if state == "ruled_in":
        draw.polygon([(88, 4), (176, 164), (0, 164)], 255)
        draw.line((88, 58, 88, 116), 0, 18)
        draw.circle((88, 139), 11, 0)
    elif state == "undetermined":
        draw.circle((88, 88), 82, outline=255, width=12)
        draw.text((88, 88), "?", 255, anchor="mm", font_size=120, stroke_width=3)
    else:
        draw.rounded_rectangle((10, 10, 166, 166), 16, outline=255, width=12)
        draw.line((48, 88, 128, 88), 255, 16)
    return mask.reduce(4)


def captioned(images: Sequence[ReportedImage]) -> Iterator[tuple[str, ReportedImage, Source]]:
    """The caption, case and source of each tile. A single image has an empty caption."""
    for number, image in enumerate(images, 1):
        if image.kind == "views":
            yield from ((source.view, image, source) for source in image.sources)
        elif image.kind == "volume":
            slices = f"middle of {_slice_count(image)}"
            yield f"Series {number}, {slices}" if len(images) > 1 else slices.capitalize(), image, image.sources[0]
        else:
            yield f"Image {number}" if len(images) > 1 else "", image, image.sources[0]


def _slice_count(image: ReportedImage) -> str:
    """The number of slices in words. Without it, a series that is cut short at one end would look whole."""
    try:
        return f"{sum(map(frame_count, image.headers))} slices"
    except (InputError, ValueError):
        return "the slices"


def preview(image: ReportedImage, source: Source, side: int) -> Image.Image:
    """The pixels in their own proportions, with `side` as the longer side."""
    if image.kind != "volume":
        rows, columns = (max(1, int(text_of(source.header, keyword))) for keyword in ("Rows", "Columns"))
        return load_preview(source.file, _fitted(rows, columns, side))
    stack = stack_slices((one.file, one.header) for one in image.sources)
    (values,) = real_values([stack.slices[len(stack.slices) // 2]])
    width, height, _ = np.linalg.norm(stack.steps, axis=0)
    rows, columns = _fitted(values.shape[0] * height, values.shape[1] * width, side)
    return as_picture(stretched(values)[None]).resize((columns, rows), Image.Resampling.BILINEAR)


def _fitted(height: float, width: float, side: int) -> tuple[int, int]:
    scale = side / max(height, width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _left(report: Report) -> Block:
    cases = report.images
    if not any(case.has_masks for case in cases):
        elsewhere = [_text(Note("masks_not_shown"), 18, _IMAGES, _AMBER)] if any(case.seg for case in cases) else []
        return _stacked([_images(cases), *elsewhere], _GAP)
    if len(cases) == 1:
        first, *others = _outlined(cases[0], "", [_IMAGES, *[_HALF] * (_MOST_SLICES - 1)])
        return _stacked([first, _legend(report), *_in_pairs(others)], _GAP)
    shown, noun = cases[:MOST_IMAGES], NOUNS[cases[0].kind][0].capitalize()
    tiles = [tile for number, case in enumerate(shown, 1) for tile in _outlined(case, f"{noun} {number}", [_HALF] * 2)]
    more = [_text(Note("partly_shown", shown=len(shown), count=len(cases)), 18, _IMAGES)] if cases[MOST_IMAGES:] else []
    return _stacked([*_in_pairs(tiles), _legend(report), *more], _GAP)


def _outlined(case: ReportedImage, name: str, sides: Sequence[int]) -> list[Block]:
    """A case's slices with their contours and captions, or its plain tile if it has none to show."""
    try:
        drawn = list(sections(case, sides)) if case.has_masks else []
    except (InputError, ValueError):
        drawn = []
    tiles: list[tuple[Block, str]] = [
        (_centred(one.picture, side), one.caption) for one, side in zip(drawn, sides, strict=False)
    ]
    tiles = tiles or [(_tile(case, case.sources[0], sides[0]), "no mask drawn")]
    captions = [", ".join(filter(None, (name, caption))).capitalize() for _, caption in tiles]
    return [
        _stacked([_text(caption, 16, tile.width, _GREY), tile]) if caption else tile
        for caption, (tile, _) in zip(captions, tiles, strict=True)
    ]


def _centred(picture: Image.Image, width: int) -> Image.Image:
    tile = Image.new("RGB", (width, picture.height))
    tile.paste(picture, ((width - picture.width) // 2, 0))
    return tile


def _legend(report: Report) -> Block:
    """The kinds of line, and the colour of each structure that has a mask."""
    segments = [one for case in report.images if case.has_masks for one in case.segments if one.planes]
    if not segments:
        return _text(Note("nothing_marked"), 18, _IMAGES, _AMBER)
    kinds = {False: "The model's mask", True: "The possible mask"}
    lines = [(_WHITE, kind, kinds[kind]) for kind in sorted({one.is_possible for one in segments})]
    places = sorted({one.structure for one in segments})
    colours = [(colour_of(place), False, report.structures[place].title) for place in places]

    def entry(colour: str, is_possible: bool, words: str) -> Block:
        line = swatch(colour, is_possible, line_height(16), _PAGE)
        return _beside(line, _text(words, 16, _HALF - line.width - _GAP))

    return _stacked([row for some in (lines, colours) for row in _in_pairs([entry(*one) for one in some])], 2)


def _in_pairs(tiles: Sequence[Block]) -> list[Block]:
    return [_beside(*tiles[start : start + 2]) for start in range(0, len(tiles), 2)]


def _beside(*parts: Block) -> Block:
    *lefts, right = accumulate((part.width + _GAP for part in parts), initial=0)
    placed = [(part, left, 0) for part, left in zip(parts, lefts, strict=True)]
    return Panel(right - _GAP, max(part.height for part in parts), _PAGE, placed)


def _images(cases: Sequence[ReportedImage]) -> Block:
    images = list(captioned(cases))
    if len(images) == 1 and not images[0][0]:
        return _tile(*images[0][1:], _IMAGES)
    shown, gap = images[:MOST_IMAGES], _GAP
    columns = ceil(sqrt(len(shown)))
    side = (_IMAGES + gap) // columns - gap
    step = side + line_height(16) + gap
    grid = Image.new("RGB", (_IMAGES, ceil(len(shown) / columns) * step), _PAGE)
    for index, (caption, image, source) in enumerate(shown):
        tile = _stacked([_text(caption, 16, side, _GREY), _tile(image, source, side)])
        grid.paste(painted(tile), (index % columns * (side + gap), index // columns * step))
    if len(images) == len(shown):
        return grid
    return _stacked([grid, _text(Note("partly_shown", shown=len(shown), count=len(images)), 18, _IMAGES)])


def _tile(image: ReportedImage, source: Source, side: int) -> Block:
    tile = Image.new("RGB", (side, side))
    try:
        shown = preview(image, source, side)
    except (InputError, ValueError):
        note = Note("not_shown", noun="series" if image.kind == "volume" else "image")
        shown = painted(_text(note, 18, min(side - 24, 220), _GREY, "black"))
    tile.paste(shown, ((side - shown.width) // 2, (side - shown.height) // 2))
    return tile


def _section(heading: str, parts: Sequence[Block]) -> Block:
    return _stacked([Image.new("RGB", (1, 2), _PAGE), _text(heading.upper(), 18, _SIDE, _GREY), *parts], 2)


def _listed(lines: Sequence[str], size: int, width: int, ink: str = _WHITE, fill: str = _PAGE) -> list[Block]:
    if len(lines) > _MOST_LINES:
        return [_text("; ".join(lines), 20, width, ink, fill)]
    parts: list[Block] = [_text(line, size, width, ink, fill) for line in lines]
    if len(parts) == 1 or all(part.height == line_height(size) for part in parts):
        return parts
    # Once an entry runs over a line, only a gap shows where the next begins.
    return [_stacked([_text(line, 20, width, ink, fill) for line in lines], 12, fill=fill)]


def _text(text: str, size: int, width: int, ink: str = _WHITE, fill: str = _PAGE) -> Lettering:
    return Lettering(paragraph(text, size, width), ink, fill)


def _stacked(parts: Sequence[Block], gap: int = 0, margin: int = 0, fill: str = _PAGE) -> Panel:
    width = max((part.width for part in parts), default=0)
    *tops, bottom = accumulate((part.height + gap for part in parts), initial=margin)
    placed = [(part, margin, top) for part, top in zip(parts, tops, strict=True)]
    return Panel(width + 2 * margin, bottom - gap + margin, fill, placed)
