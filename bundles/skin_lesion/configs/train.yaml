# Fit the head on the images of a table. The network and the preprocessing are those of inference.yaml.
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/train.csv'
penalty: 0.00003 # the best of 0.001, 0.0001, 0.00003 and 0.00001 on a quarter of 2,800 training lesions, held out
bfloat16: true # faster on processors that have it; set false on others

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
    bfloat16: "@bfloat16"
    save_path: $@bundle_root + '/models/head.safetensors'
