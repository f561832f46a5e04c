# A 2D U-Net for colour images of 128×128 pixels, with which measure_segmentation.py measures skin lesions.
bundle_root: .
device: $torch.device('cpu')
datalist: []

preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image, ensure_channel_first: true}
    - {_target_: ScaleIntensityRanged, keys: image, a_min: 0, a_max: 255, b_min: -1, b_max: 1}
network:
  _target_: UNet
  spatial_dims: 2
  in_channels: 3
  out_channels: 2
  channels: [16, 32, 48, 64, 96]
  strides: [2, 2, 2, 2]
  num_res_units: 2
  norm: batch
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader:
    _target_: DataLoader
    dataset: {_target_: Dataset, data: "@datalist", transform: "@preprocessing"}
  network: "@network"
  val_handlers:
    - _target_: CheckpointLoader
      load_path: $@bundle_root + '/models/model.pt'
      load_dict: {model: "@network"}
