# Measure the model of inference.yaml and its calibration on the images of a table, into output_dir/metrics.csv.
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/test.csv'
output_dir: $@bundle_root + '/eval'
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
postprocessing:
  _target_: monai_conformal.transforms.ConformalDecisiond
  calibration: "@calibration"
  model: $@model.fingerprint
  scores: logits
group_metrics:
  set_size: {_target_: monai_conformal.handlers.GroupSetSize}
  coverage_disparity: {_target_: monai_conformal.handlers.GroupDisparity}
auc_per_class: >-
  ${'auc/' + name: monai.handlers.ROCAUC(output_transform=lambda cases, k=k: (
  [case['pred'].softmax(0)[k, None] for case in cases], [torch.tensor([case['label'] == k]) for case in cases]))
  for k, name in enumerate(@model.classes)}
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
    coverage: {_target_: monai_conformal.handlers.GroupCoverage}
  additional_metrics: $@group_metrics | @auc_per_class
  val_handlers: "@handlers"
run: [$@evaluator.run()]
