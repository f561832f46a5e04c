# Score the files under dataset_dir, and write the results to output_dir.
imports: [$$import glob, $$import scripts]
bundle_root: .
dataset_dir: $$@bundle_root + '/data'
output_dir: $$@bundle_root + '/eval'
device: $$torch.device('cuda' if torch.cuda.is_available() else 'cpu')

preprocessing: $$$preprocessing
network_def: $$scripts.parts.as_network(scripts.source.network)
network: $$@network_def.to(@device)
inferer: $inferer
postprocessing:
  _target_: Compose
  transforms: $postprocessing
handlers:
  - _target_: CheckpointLoader
    load_path: $$@bundle_root + '/models/model.pt'
    load_dict: {model: "@network"}$saver

files: $$sorted(glob.glob(glob.escape(@dataset_dir) + '/**', recursive=True))
datalist: "$$[{'image': file, 'file': file} for file in @files if file.lower().endswith($extensions)]"
dataset: {_target_: Dataset, data: "@datalist", transform: "@preprocessing"}
dataloader: {_target_: DataLoader, dataset: "@dataset", batch_size: 1}
evaluator:
  _target_: SupervisedEvaluator
  device: "@device"
  val_data_loader: "@dataloader"
  network: "@network"
  inferer: "@inferer"
  postprocessing: "@postprocessing"
  val_handlers: "@handlers"
run: [$$@evaluator.run()]
