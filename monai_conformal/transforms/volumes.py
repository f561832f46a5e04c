"""The volume loader as MONAI transforms."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import SimpleITK
import torch
from monai.config import PathLike
from monai.data import MetaTensor
from monai.transforms import MapTransform
from monai.utils import ImageMetaKey, MetaKeys, SpaceKeys, ensure_tuple

from monai_conformal.dicom.volumes import is_blank_volume, load_volume, ras_affine
from monai_conformal.transforms.cases import BLANK_KEY


class LoadDicomVolumed(MapTransform):
    """Load the images of one series, in any order, or a multi-frame file, as (1, columns, rows, slices).

    Values are real, such as Hounsfield units, and the affine is RAS, as when `LoadImaged` reads a NIfTI file. Slices
    that make no single, whole volume raise an error. It adds `is_blank`: such a case comes out `non_diagnostic`.
    """

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = {**data, BLANK_KEY: bool(data.get(BLANK_KEY))}
        for key in self.key_iterator(result):
            files: Sequence[PathLike] = ensure_tuple(data[key])
            volume = load_volume(map(str, files))
            result[BLANK_KEY] |= is_blank_volume(volume)
            result[key] = _as_tensor(volume, str(files[0]))
        return result


def _as_tensor(volume: SimpleITK.Image, file: str) -> MetaTensor:
    affine = ras_affine(volume)
    meta = {
        MetaKeys.AFFINE: torch.from_numpy(affine.copy()),
        MetaKeys.ORIGINAL_AFFINE: affine,
        MetaKeys.SPACE: SpaceKeys.RAS,
        MetaKeys.SPATIAL_SHAPE: np.asarray(volume.GetSize()),
        MetaKeys.ORIGINAL_CHANNEL_DIM: 0,
        ImageMetaKey.FILENAME_OR_OBJ: file,
    }
    return MetaTensor(torch.from_numpy(SimpleITK.GetArrayViewFromImage(volume).T[None].copy()), meta=meta)
