# Give this after bundles/hippocampus/configs/train.yaml.
epochs: 20
learning_rate: 0.005
dataloader::batch_size: 12
dataset::transform::transforms:
  - {_target_: LoadImaged, keys: "@both", ensure_channel_first: true}
  - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: -1, b_max: 1}
  - {_target_: ScaleIntensityRanged, keys: mask, a_min: 0, a_max: 255, b_min: 0, b_max: 1}
  - {_target_: RandFlipd, keys: "@both", prob: 0.5, spatial_axis: 1}
  - {_target_: RandFlipd, keys: "@both", prob: 0.5, spatial_axis: 0}
  - {_target_: Lambdad, keys: "@both", func: "$lambda image: image.as_tensor()", track_meta: false}
