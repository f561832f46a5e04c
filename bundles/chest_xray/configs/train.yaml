# Fit the head on the images of a table. The network and the preprocessing are those of inference.yaml.
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/train.csv'
penalty: 0.001 # the best of 0.003, 0.001 and 0.0003 in cross-validation by patient within the training split

inference:
  _target_: monai_conformal.pipeline.read_inference_config
  bundle_root: "@bundle_root"
cases:
  _target_: monai_conformal.networks.labelled_cases
  table: "@table"
  classes: "@_meta_::conformal::classes"
dataset:
  _target_: Dataset
  data: "@cases"
  transform: $@inference.get_parsed_content('preprocessing')
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 8
run:
  - _target_: monai_conformal.networks.train_head
    data_loader: "@dataloader"
    network: $@inference.get_parsed_content('network')
    penalty: "@penalty"
    save_path: $@bundle_root + '/models/head.safetensors'
    outliers_path: $@bundle_root + '/models/outliers.safetensors'
