# Calibrate the model of inference.yaml on the volumes and masks of a table, from patients that it was not trained on.
imports: [$import csv, $import pathlib]
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/calibration.csv'
policy: $@bundle_root + '/policy.yaml'
calibration: $@bundle_root + '/models/calibration.json'

inference:
  _target_: monai_conformal.pipeline.read_inference_config
  bundle_root: "@bundle_root"
conformal:
  _target_: monai_conformal.pipeline.Overlay
  bundle_root: "@bundle_root"
  preprocessing: $@inference.get_parsed_content('preprocessing')
  policy: "@policy"
  calibration: "@calibration"
rows: "$list(csv.DictReader(pathlib.Path(@table).read_text('utf-8-sig').splitlines()))"
cases: "$[row | {key: str(pathlib.Path(@table).parent / row[key]) for key in ('image', 'mask')} for row in @rows]"
dataset:
  _target_: Dataset
  data: "@cases"
  transform: $@conformal.transform
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 1
evaluator:
  _target_: SupervisedEvaluator
  device: $@conformal.model.device
  val_data_loader: "@dataloader"
  network: $@conformal.model.network
run: ["$@conformal.calibrate(@evaluator, 'mask')"]
