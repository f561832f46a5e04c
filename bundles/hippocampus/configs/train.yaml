# Train the network of inference.yaml on the volumes and masks of a table, into models/model.pt.
imports: [$import csv, $import pathlib]
bundle_root: .
dataset_dir: $@bundle_root + '/data'
table: $@dataset_dir + '/train.csv'
epochs: 35
learning_rate: 0.01
seed: 0

inference:
  _target_: monai_conformal.pipeline.read_inference_config
  bundle_root: "@bundle_root"
network: $@inference.get_parsed_content('network')
roi_size: $@inference['roi_size']
rows: "$list(csv.DictReader(pathlib.Path(@table).read_text('utf-8-sig').splitlines()))"
cases: "$[row | {key: str(pathlib.Path(@table).parent / row[key]) for key in ('image', 'mask')} for row in @rows]"
both: [image, mask]
dataset:
  _target_: CacheDataset
  data: "@cases"
  progress: false
  transform:
    _target_: Compose
    transforms:
      - {_target_: LoadImaged, keys: "@both"}
      - {_target_: EnsureChannelFirstd, keys: "@both"}
      - {_target_: NormalizeIntensityd, keys: image}
      - {_target_: Orientationd, keys: "@both", axcodes: RAS, labels: null}
      - {_target_: Spacingd, keys: "@both", pixdim: [1, 1, 1], mode: [bilinear, nearest]}
      - {_target_: SpatialPadd, keys: "@both", spatial_size: "@roi_size"}
      - {_target_: RandSpatialCropd, keys: "@both", roi_size: "@roi_size"}
      - {_target_: RandFlipd, keys: "@both", prob: 0.5, spatial_axis: 0} # a left side looks like a mirrored right one
      - {_target_: Lambdad, keys: "@both", func: "$lambda volume: volume.as_tensor()", track_meta: false}
dataloader:
  _target_: DataLoader
  dataset: "@dataset"
  batch_size: 2
  shuffle: true
optimizer:
  _target_: torch.optim.AdamW
  params: $@network.parameters()
  lr: "@learning_rate"
schedule:
  _target_: torch.optim.lr_scheduler.OneCycleLR
  optimizer: "@optimizer"
  max_lr: "@learning_rate"
  total_steps: $@epochs * len(@dataloader)
  pct_start: 0.1
handlers:
  - {_target_: LrScheduleHandler, lr_scheduler: "@schedule", epoch_level: false, print_lr: false}
  - _target_: StatsHandler
    output_transform: "$lambda output: {'loss': output['loss']}"
    iteration_log: "$lambda engine, iteration: iteration % engine.state.epoch_length == 0"
  - _target_: CheckpointSaver
    save_dir: $@bundle_root + '/models'
    save_dict: {model: "@network"}
    save_final: true
    final_filename: model.pt
trainer:
  _target_: SupervisedTrainer
  device: $@inference.get_parsed_content('device')
  max_epochs: "@epochs"
  train_data_loader: "@dataloader"
  prepare_batch: "$lambda batch, device, *_, **__: (batch['image'].to(device), batch['mask'].to(device))"
  network: "@network"
  optimizer: "@optimizer"
  loss_function: {_target_: DiceCELoss, to_onehot_y: true, softmax: true}
  decollate: false
  train_handlers: "@handlers"
initialize: [$monai.utils.set_determinism(@seed)]
run: [$@trainer.run()]
