# Segment the NIfTI volumes under dataset_dir/images, and write a label map of each to output_dir.
imports: [$import glob]
bundle_root: .
dataset_dir: $@bundle_root + '/data'
output_dir: $@bundle_root + '/eval'
device: $torch.device('cuda' if torch.cuda.is_available() else 'cpu')
roi_size: [32, 48, 32]

preprocessing:
  _target_: Compose
  transforms:
    - {_target_: LoadImaged, keys: image}
    - {_target_: EnsureChannelFirstd, keys: image}
    - {_target_: NormalizeIntensityd, keys: image}
    - {_target_: Orientationd, keys: image, axcodes: RAS, labels: null}
    - {_target_: Spacingd, keys: image, pixdim: [1, 1, 1], mode: bilinear}
network_def:
  _target_: UNet
  spatial_dims: 3
  in_channels: 1
  out_channels: 3
  channels: [16, 32, 64]
  strides: [2, 2]
  num_res_units: 2
  norm: batch
network: $@network_def.to(@device)
inferer:
  _target_: SlidingWindowInferer
  roi_size: "@roi_size"
  sw_batch_size: 4
  overlap: 0.25
  mode: gaussian
handlers:
  - _target_: CheckpointLoader
    load_path: $@bundle_root + '/models/model.pt'
    load_dict: {model: "@network"}
    map_location: "@device"

datalist: "$[{'image': file} for file in sorted(glob.glob(glob.escape(@dataset_dir) + '/images/*.nii*'))]"
dataset:
  _target_: Dataset
  data: "@datalist"
  transform: "@preprocessing"
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 1
postprocessing:
  _target_: Compose
  transforms:
    - {_target_: Invertd, keys: pred, transform: "@preprocessing", orig_keys: image, nearest_interp: false}
    - {_target_: AsDiscreted, keys: pred, argmax: true}
    - {_target_: SaveImaged, keys: pred, output_dir: "@output_dir", output_postfix: mask, output_dtype: uint8, separate_folder: false}
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  network: "@network"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
run: [$@evaluator.run()]
