# Draft a report for each frontal chest radiograph under dataset_dir, gate the drafts, and write them to output_dir.
imports: [$import os]
bundle_root: .
dataset_dir: $@bundle_root + '/data'
output_dir: $@bundle_root + '/eval'
checkpoint: $@bundle_root + '/models/drafter'
gate: $@bundle_root + '/models/gate.json'
device: $torch.device('cuda' if torch.cuda.is_available() else 'cpu')
encoder: $os.environ.get('MONAI_CONFORMAL_ENCODER') or 'facebook/dinov2-small'

preprocessing:
  _target_: Compose
  transforms:
    - {_target_: monai_conformal.transforms.LoadDicomd, keys: image, size: 224, channels: 3}
image_tokens:
  _target_: monai_conformal.networks.ImageTokens
  encoder: "@encoder"
  bfloat16: true
network_def:
  _target_: monai_conformal.networks.ReportDrafter
  encoder: "@image_tokens"
  checkpoint: "@checkpoint"
  drafts: 10
  temperature: 1.0
  max_tokens: 128
network: $@network_def.to(@device)
handlers:
  - _target_: monai_conformal.handlers.ReleaseSaver
    output_dir: "@output_dir"
    gate: "@gate"
    drafter:
      _target_: monai_conformal.handlers.BundleFingerprint
      bundle_root: "@bundle_root"
      network: "@network"
      preprocessing: "@preprocessing"

datalist:
  _target_: monai_conformal.pipeline.selected_images
  folder: "@dataset_dir"
  bundle_root: "@bundle_root"
dataset:
  _target_: Dataset
  data: "@datalist"
  transform:
    _target_: Compose
    transforms:
      - _target_: monai_conformal.transforms.ReadDemographicsd
        selection: "@_meta_::conformal::selection"
      - "@preprocessing"
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 8
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  network: "@network"
  val_handlers: "@handlers"
run: [$@evaluator.run()]
