# Measure the model of inference.yaml and its calibration on the volumes and masks of a table, into output_dir/metrics.csv.
imports: [$import csv, $import pathlib, $from monai_conformal.handlers import GroupMaskRate]
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/test.csv'
output_dir: $@bundle_root + '/eval'
policy: $@bundle_root + '/policy.yaml'
calibration: $@bundle_root + '/models/calibration.json'

model:
  _target_: monai_conformal.pipeline.Model
  bundle: "@bundle_root"
  policy: "@policy"
rows: "$list(csv.DictReader(pathlib.Path(@table).read_text('utf-8-sig').splitlines()))"
cases: "$[row | {key: str(pathlib.Path(@table).parent / row[key]) for key in ('image', 'mask')} for row in @rows]"
dataset:
  _target_: Dataset
  data: "@cases"
  transform:
    _target_: monai_conformal.transforms.TrackedCompose
    transforms: $@model.preprocessing.transforms
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 1
postprocessing:
  _target_: monai_conformal.transforms.ConformalDecisiond
  calibration: "@calibration"
  model: $@model.fingerprint
  scores: logits
  label_key: mask
  postprocessing: $monai.transforms.Compose(@model.postprocessing.steps) # so that the own mask is the bundle's
measures: [missed_voxels, size_coverage, accepted, wrongly_accepted]
handlers:
  - {_target_: StatsHandler, iteration_log: false}
  - {_target_: MetricsSaver, save_dir: "@output_dir", metrics: "*"}
evaluator:
  _target_: SupervisedEvaluator
  device: $@model.device
  val_data_loader: "@dataloader"
  network: $@model.network
  inferer: $@model.inferer
  postprocessing: "@postprocessing"
  key_val_metric:
    missed_voxels: {_target_: monai_conformal.handlers.GroupMaskRate}
  additional_metrics: >-
    ${f'{measure}/{name}': GroupMaskRate(measure, name)
    for measure in @measures for name in @model.classes}
  val_handlers: "@handlers"
run: [$@evaluator.run()]
