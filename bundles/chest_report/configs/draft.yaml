# Write the draft table that `gate calibrate` reads, for the images and reports of patients that were not trained on.
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/calibration.csv'
drafts: $@bundle_root + '/eval/drafts.csv'
attributes: [sex, age] # those that the gate's policy groups by

drafter:
  _target_: monai_conformal.pipeline.BundleDrafter
  bundle: "@bundle_root"
cases:
  _target_: monai_conformal.networks.reported_cases
  table: "@table"
dataset:
  _target_: Dataset
  data: "@cases"
  transform:
    _target_: Compose
    transforms:
      - _target_: monai_conformal.transforms.ReadDemographicsd
        attributes: "@attributes"
        selection: $@drafter.selection
      - $@drafter.preprocessing
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 8
handlers:
  - _target_: monai_conformal.handlers.DraftSaver
    path: "@drafts"
    attributes: "@attributes"
    drafter: $@drafter.fingerprint
evaluator:
  _target_: SupervisedEvaluator
  device: $@drafter.device
  val_data_loader: "@dataloader"
  network: $@drafter.network
  val_handlers: "@handlers"
run: [$@evaluator.run()]
