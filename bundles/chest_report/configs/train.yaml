# Train the decoder on the images and reports of a table. The encoder and the preprocessing are those of inference.yaml.
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/train.csv'
device: $torch.device('cuda' if torch.cuda.is_available() else 'cpu')
decoder: null # a new, small GPT-2. To fine-tune a pretrained decoder, give its name on the hub or its folder
epochs: 10
learning_rate: null # 0.003 for a new decoder, 0.0001 for a pretrained one

inference:
  _target_: monai_conformal.pipeline.read_inference_config
  bundle_root: "@bundle_root"
cases:
  _target_: monai_conformal.networks.reported_cases
  table: "@table"
dataset:
  _target_: Dataset
  data: "@cases"
  transform: $@inference.get_parsed_content('preprocessing')
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 1
run:
  - _target_: monai_conformal.networks.train_drafter
    encoder: $@inference.get_parsed_content('image_tokens').to(@device)
    data_loader: "@dataloader"
    checkpoint: $@inference.get_parsed_content('checkpoint')
    decoder: "@decoder"
    epochs: "@epochs"
    learning_rate: "@learning_rate"
