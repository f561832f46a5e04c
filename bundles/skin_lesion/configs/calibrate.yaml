# Calibrate the model of inference.yaml on the images of a table, from patients that it was not trained on.
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/calibration.csv'
policy: $@bundle_root + '/policy.yaml'
calibration: $@bundle_root + '/models/calibration.json'

model:
  _target_: monai_conformal.pipeline.Model
  bundle: "@bundle_root"
cases:
  _target_: monai_conformal.networks.labelled_cases
  table: "@table"
  classes: $@model.classes
dataset:
  _target_: Dataset
  data: "@cases"
  transform:
    _target_: Compose
    transforms:
      - _target_: monai_conformal.transforms.ReadDemographicsd
        selection: $@model.selection
      - $@model.preprocessing
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 1
handlers:
  - _target_: monai_conformal.handlers.CalibrationSaver
    policy: "@policy"
    path: "@calibration"
    classes: $@model.classes
    model: $@model.fingerprint
    scores: logits
evaluator:
  _target_: SupervisedEvaluator
  device: $@model.device
  val_data_loader: "@dataloader"
  network: $@model.network
  inferer: $@model.inferer
  val_handlers: "@handlers"
run: [$@evaluator.run()]
