"""The pixel loader and the header's attributes as a MONAI reader and transforms."""

import json
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection, PathLike
from monai.data import ImageReader, MetaTensor
from monai.transforms import MapTransform, Transform
from monai.utils import ImageMetaKey, MetaKeys, SpaceKeys, ensure_tuple
from numpy.typing import NDArray
from pydicom import Dataset

from monai_conformal.dicom.attributes import is_header_attribute, read_attributes
from monai_conformal.dicom.cases import STUDY_KEY
from monai_conformal.dicom.codecs import is_picture
from monai_conformal.dicom.header import read_header
from monai_conformal.dicom.history import is_first_study
from monai_conformal.dicom.pixels import is_blank, load_pixels
from monai_conformal.dicom.scope import InputRules, nifti_traits, read_traits
from monai_conformal.dicom.selection import Input, Selection, shared_attributes
from monai_conformal.dicom.slices import stack_slices
from monai_conformal.dicom.volumes import Volume, is_blank_volume, is_nifti, read_volume
from monai_conformal.errors import InputError, listed
from monai_conformal.settings import validated
from monai_conformal.transforms.data import BLANK_KEY, EVEN_POLARITY_KEY, cell_text


class DicomReader(ImageReader):
    """A reader for `LoadImage` that gives what `LoadDicom` gives: channel first, rows before columns.

    `LoadImage` tries MONAI's other readers on a file that this one refuses. `LoadDicom` does not.

    Args:
        size: rows and columns to resize to, or one number for both.
        channels: 1 or 3; by default as the image is stored.
    """

    def __init__(self, size: int | tuple[int, int] | None = None, channels: int | None = None) -> None:
        self.size = size
        self.channels = channels

    def verify_suffix(self, filename: Sequence[PathLike] | PathLike) -> bool:
        """DICOM files have any ending or none."""
        return True

    def read(self, data: Sequence[PathLike] | PathLike, **kwargs: Any) -> NDArray[np.float32]:
        """Several files are stacked as channels."""
        return np.concatenate([load_pixels(path, self.size, self.channels, **kwargs) for path in ensure_tuple(data)])

    def get_data(self, img: NDArray[np.float32]) -> tuple[NDArray[np.float32], dict[str, Any]]:
        shape = np.asarray(img.shape[1:])
        return img, {MetaKeys.ORIGINAL_CHANNEL_DIM: 0, MetaKeys.SPATIAL_SHAPE: shape, EVEN_POLARITY_KEY: True}


class LoadDicom(Transform):
    """Load a DICOM image, a PNG or a JPEG as (channels, rows, columns) in [0, 1], with dense tissue bright.

    A list of files, such as the views of a study, is stacked as channels in its order.

    Args:
        size: rows and columns to resize to, or one number for both.
        channels: 1 or 3; by default as the image is stored.

    Raises:
        InputError: when called on a file that is missing, damaged or no image.

    Example:
        >>> from pydicom.data import get_testdata_file
        >>> image = LoadDicom(size=64, channels=3)(get_testdata_file("CT_small.dcm"))
        >>> tuple(image.shape)
        (3, 64, 64)
    """

    def __init__(self, size: int | tuple[int, int] | None = None, channels: int | None = None) -> None:
        self.reader = DicomReader(size, channels)

    def __call__(self, data: Sequence[PathLike] | PathLike) -> MetaTensor:
        pixels, meta = self.reader.get_data(self.reader.read(data))
        return MetaTensor(
            torch.from_numpy(pixels), meta=meta | {ImageMetaKey.FILENAME_OR_OBJ: str(ensure_tuple(data)[0])}
        )


class LoadDicomd(MapTransform):
    """Dictionary-based wrapper of `LoadDicom`. It adds `is_blank`: such a case comes out `non_diagnostic`.

    Args:
        keys: each holds a path, or a list of paths.
        size: rows and columns to resize to, or one number for both.
        channels: 1 or 3; by default as the image is stored.
        allow_missing_keys: leave out a key that the data lacks.

    Raises:
        InputError: when called on a file that is missing, damaged or no image.

    Example:
        >>> from pydicom.data import get_testdata_file
        >>> data = LoadDicomd("image", size=64)({"image": get_testdata_file("CT_small.dcm")})
        >>> tuple(data["image"].shape), data["is_blank"]
        ((1, 64, 64), False)
    """

    def __init__(
        self,
        keys: KeysCollection,
        size: int | tuple[int, int] | None = None,
        channels: int | None = None,
        allow_missing_keys: bool = False,
    ) -> None:
        super().__init__(keys, allow_missing_keys)
        self.loader = LoadDicom(size, channels)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        images = {key: self.loader(data[key]) for key in self.key_iterator(dict(data))}
        views = (
            view
            for key, image in images.items()
            for view in np.array_split(image.numpy(), len(ensure_tuple(data[key])))
        )
        blank = bool(data.get(BLANK_KEY)) or any(map(is_blank, views))
        return {**data, **images, BLANK_KEY: blank}


class ReadDemographicsd(MapTransform):
    """Store a case's attributes as one JSON string, which survives collation whatever tags a file lacks.

    It holds `file`, id, study_uid, patient_id, sex, age, ethnicity, view and `attributes`, each as text and ""
    when unknown. What the header doesn't tell is taken from the data dictionary, under the same name.
    `skipped` holds the reason why the model may not see the image, or "". It also holds what a calibration's scope
    reads, and what `ReportSaver` needs to assemble the study.

    Args:
        keys: the image, as a path or as loaded by any MONAI reader. Of several, the first is read.
        attributes: further DICOM keywords or tags, or keys of the data dictionary. `first_study` may be absent.
        output_key: where to store the string.
        selection: rules for the images that the model may see. Nothing is decided for any other.
        input: what one case is, as in a bundle's metadata. For a volume or views, the key holds a list of paths.

    Raises:
        InputError: the selection or input is not valid; when called, a header can't be read or the files make no case.

    Example:
        >>> from pydicom.data import get_testdata_file
        >>> data = ReadDemographicsd(attributes="Modality")({"image": get_testdata_file("CT_small.dcm")})
        >>> json.loads(data["demographics"])["Modality"]
        'CT'
    """

    def __init__(
        self,
        keys: KeysCollection = "image",
        attributes: Sequence[str] | str = (),
        output_key: str = "demographics",
        selection: Selection | Mapping[str, Any] | None = None,
        input: Input | Mapping[str, Any] | str = "image",
    ) -> None:
        super().__init__(keys)
        self.input = validated({"kind": input} if isinstance(input, str) else input, Input, "input")
        self.attributes: tuple[str, ...] = ensure_tuple(attributes)
        self.output_key = output_key
        self.selection = validated(selection or {}, Selection, "selection")
        self.evens_polarity: bool | None = None  # by default the loader tells, later on

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        files = self._files(data[self.first_key(dict(data))])
        headers = [Dataset() if is_picture(file) or is_nifti(file) else read_header(file) for file in files]
        given = (name for name in self.attributes if name in data or is_first_study(name))
        columns = [name for name in given if not is_header_attribute(name)]
        extra = [name for name in self.attributes if name not in columns]
        told = shared_attributes([read_attributes(one, extra) for one in headers], self.input.case_id(headers[0]))
        values: dict[str, Any] = {name: told.get(name) or cell_text(data.get(name)) for name in (*told, *columns)}
        judged = [header for header in headers if header]  # a PNG, JPEG or NIfTI file has no header to judge
        study = json.loads(data.get(STUDY_KEY) or "{}")
        selection = self.selection if self.selection != Selection() else Selection(**study.get("selection", {}))
        skipped = next(filter(None, map(selection.reason_to_skip, judged)), "")
        values |= {"id": values["id"] or files[0], "file": files[0], "skipped": skipped}
        if judged:
            rules = InputRules(selection=selection, input=self.input, evens_polarity=self.evens_polarity)
            values |= {"rules": rules.model_dump_json(exclude_defaults=True), "others": study.get("others", [])}
        if not skipped:
            values |= self._traits(files, judged)
        if self.input.kind != "image":
            views = [view.name for view in self.input.views]
            if views and judged and [self.input.views_of(header) for header in judged] != [[name] for name in views]:
                raise InputError(
                    f"{listed(files)} are not the views {', '.join(views)}. Give each once, in that order."
                )
            values["parts"] = {"kind": self.input.kind, "files": files, "views": views}
        return {**data, self.output_key: json.dumps(values)}

    def _traits(self, files: Sequence[str], headers: Sequence[Dataset]) -> dict[str, str]:
        is_volume = self.input.kind == "volume"
        if not headers:
            return nifti_traits(Path(files[0])) if is_volume and is_nifti(files[0]) else {}
        slices = zip(map(Path, files), headers, strict=False)
        return read_traits(headers, stack_slices(slices, self.input.min_slices) if is_volume else None)

    def _files(self, image: object) -> list[str]:
        if self.input.kind == "image" and isinstance(image, list | tuple):
            raise InputError(f"{self.keys[0]!r} holds several files. Tell ReadDemographicsd its `input`.")
        if self.input.kind == "image":
            return [_file_of(image, self.keys[0])]
        # A loaded case names only its first file.
        return [_file_of(file, self.keys[0]) for file in ([None] if torch.is_tensor(image) else ensure_tuple(image))]


def _file_of(image: object, key: Hashable) -> str:
    file = image.meta.get(ImageMetaKey.FILENAME_OR_OBJ) if isinstance(image, MetaTensor) else image
    if not isinstance(file, str | Path):
        raise InputError(f"{key!r} does not tell its file. Put ReadDemographicsd before the transform that loads it.")
    return str(file)


class LoadDicomVolumed(MapTransform):
    """Load the images of one series, in any order, or a multi-frame file, as (1, columns, rows, slices).

    Values are real, such as Hounsfield units, and the affine is RAS, as when `LoadImaged` reads a NIfTI file. Slices
    that make no single, whole volume raise an error. It adds `is_blank`: such a case comes out `non_diagnostic`.

    Args:
        keys: each holds the paths of a series, or the path of a multi-frame file.
        allow_missing_keys: leave out a key that the data lacks.

    Raises:
        InputError: when called on files that can't be read, or make no single, whole volume.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = {**data, BLANK_KEY: bool(data.get(BLANK_KEY))}
        for key in self.key_iterator(result):
            files: Sequence[PathLike] = ensure_tuple(data[key])
            volume = read_volume(map(str, files))
            result[BLANK_KEY] |= is_blank_volume(volume.voxels)
            result[key] = _as_tensor(volume, str(files[0]))
        return result


def _as_tensor(volume: Volume, file: str) -> MetaTensor:
    voxels, affine = volume
    meta = {
        MetaKeys.AFFINE: torch.from_numpy(affine.copy()),
        MetaKeys.ORIGINAL_AFFINE: affine,
        MetaKeys.SPACE: SpaceKeys.RAS,
        MetaKeys.SPATIAL_SHAPE: np.asarray(voxels.T.shape),
        MetaKeys.ORIGINAL_CHANNEL_DIM: 0,
        ImageMetaKey.FILENAME_OR_OBJ: file,
    }
    turned = np.empty_like(voxels.T, order="C")
    for row in range(voxels.shape[1]):  # a plane stays in the processor's cache, which makes this three times as fast
        turned[:, row] = voxels[:, row].T
    return MetaTensor(torch.from_numpy(turned[None]), meta=meta)
