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
    """A reader for MONAI's `LoadImage` that returns the same pixels as `LoadDicom`, as (channels, rows, columns).

    If this reader refuses a file, `LoadImage` goes on to try MONAI's other readers. Use `LoadDicom` to avoid that.

    Args:
        size: the rows and columns to resize to, or one number for both. By default the image keeps its size.
        channels: 1 or 3. By default the image keeps the channels that it is stored with.
    """

    def __init__(self, size: int | tuple[int, int] | None = None, channels: int | None = None) -> None:
        self.size = size
        self.channels = channels

    def verify_suffix(self, filename: Sequence[PathLike] | PathLike) -> bool:
        """Accept every file name, since DICOM files may have any extension or none."""
        return True

    def read(self, data: Sequence[PathLike] | PathLike, **kwargs: Any) -> NDArray[np.float32]:
        """Read the pixels of a file. Several files are stacked as channels."""
        return np.concatenate([load_pixels(path, self.size, self.channels, **kwargs) for path in ensure_tuple(data)])

    def get_data(self, img: NDArray[np.float32]) -> tuple[NDArray[np.float32], dict[str, Any]]:
        """Return the pixels that `read` gave, together with their metadata."""
        shape = np.asarray(img.shape[1:])
        return img, {MetaKeys.ORIGINAL_CHANNEL_DIM: 0, MetaKeys.SPATIAL_SHAPE: shape, EVEN_POLARITY_KEY: True}


class LoadDicom(Transform):
    """Load a DICOM, PNG or JPEG image in the same way as the commands do.

    The result has the shape (channels, rows, columns) and values in [0, 1]. MONOCHROME1 images are inverted, so dense
    tissue is always bright.

    Args:
        size: the rows and columns to resize to, or one number for both. By default the image keeps its size.
        channels: 1 or 3. By default the image keeps the channels that it is stored with.

    Example:
        >>> from pydicom.data import get_testdata_file
        >>> image = LoadDicom(size=64, channels=3)(get_testdata_file("CT_small.dcm"))
        >>> tuple(image.shape)
        (3, 64, 64)
    """

    def __init__(self, size: int | tuple[int, int] | None = None, channels: int | None = None) -> None:
        self.reader = DicomReader(size, channels)

    def __call__(self, data: Sequence[PathLike] | PathLike) -> MetaTensor:
        """Load an image.

        Args:
            data: a path. A list of paths, such as the views of a study, is stacked as channels in its order.

        Returns:
            The pixels, with the first file's path in the metadata.

        Raises:
            InputError: a file is missing, damaged or not an image.
        """
        pixels, meta = self.reader.get_data(self.reader.read(data))
        return MetaTensor(
            torch.from_numpy(pixels), meta=meta | {ImageMetaKey.FILENAME_OR_OBJ: str(ensure_tuple(data)[0])}
        )


class LoadDicomd(MapTransform):
    """Dictionary-based wrapper of `LoadDicom`. It also adds `is_blank`, which makes a blank case `non_diagnostic`.

    Args:
        keys: the keys to load. Each holds a path or a list of paths.
        size: the rows and columns to resize to, or one number for both. By default the image keeps its size.
        channels: 1 or 3. By default the image keeps the channels that it is stored with.
        allow_missing_keys: whether to skip a key that is not in the data, instead of raising an error.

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
        """Return the data with the images in place of their paths, and with `is_blank` added.

        Raises:
            InputError: a file is missing, damaged or not an image.
        """
        images = {key: self.loader(data[key]) for key in self.key_iterator(dict(data))}
        views = (
            view
            for key, image in images.items()
            for view in np.array_split(image.numpy(), len(ensure_tuple(data[key])))
        )
        blank = bool(data.get(BLANK_KEY)) or any(map(is_blank, views))
        return {**data, **images, BLANK_KEY: blank}


class ReadDemographicsd(MapTransform):
    """Read a case's ids and demographics from its DICOM header, and store them as one JSON string.

    A string survives MONAI's collation even if the files of a batch have different tags. It holds `file`, `id`,
    `study_uid`, `patient_id`, `sex`, `age`, `ethnicity`, `view` and the `attributes` that you name. Each value is text,
    and is empty if it is unknown. A value that the header lacks is taken from the data's key of the same name.
    `skipped` says why the image fails the selection, and is otherwise empty. The string also carries what is needed to
    check the calibration's scope, and what `ReportSaver` needs to assemble the study.

    Args:
        keys: the key of the image, which is a path or was loaded by a MONAI reader. Only the first key is read.
        attributes: whatever else the policy groups by. Each is a DICOM keyword, a tag such as "0018,5101", or a key of
            the data. `first_study` may be missing from the data.
        output_key: the key to store the string under.
        selection: rules for the images that the model may see, such as `{"modality": ["CR", "DX"]}`. Any other image is
            skipped, which leaves it out of calibrations and metrics and makes it `non_diagnostic`.
        input: what one case is, as in a bundle's settings: "image", "volume", or a dictionary that lists views. For a
            volume or views, the key holds a list of paths, and this transform must come before the loader.

    Raises:
        InputError: `selection` or `input` is not valid.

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
        """Return one case's data with the JSON string added.

        Raises:
            InputError: a header can't be read, or the files do not make up one case.
        """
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
            raise InputError(
                f"{self.keys[0]!r} holds several files. Set the `input` of ReadDemographicsd to a volume or to the "
                "model's views."
            )
        if self.input.kind == "image":
            return [_file_of(image, self.keys[0])]
        # A loaded case names only its first file.
        return [_file_of(file, self.keys[0]) for file in ([None] if torch.is_tensor(image) else ensure_tuple(image))]


def _file_of(image: object, key: Hashable) -> str:
    file = image.meta.get(ImageMetaKey.FILENAME_OR_OBJ) if isinstance(image, MetaTensor) else image
    if not isinstance(file, str | Path):
        raise InputError(
            f"{key!r} does not hold a file's path. Put ReadDemographicsd before the transform that loads the image."
        )
    return str(file)


class LoadDicomVolumed(MapTransform):
    """Load a DICOM series or a multi-frame file as a volume of shape (1, columns, rows, slices).

    The result matches what `LoadImaged` gives for a NIfTI file: the values are in real units, such as Hounsfield units,
    and the affine is RAS. The transform also adds `is_blank`, which makes a blank case `non_diagnostic`.

    Args:
        keys: the keys to load. Each holds the paths of one series in any order, or the path of a multi-frame file.
        allow_missing_keys: whether to skip a key that is not in the data, instead of raising an error.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        """Return the data with the volumes in place of their paths, and with `is_blank` added.

        Raises:
            InputError: a file can't be read, or the slices do not make up one complete volume.
        """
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
