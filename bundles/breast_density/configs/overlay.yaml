# For the model zoo's breast_density_classification, after calibrate.yaml or predict.yaml: the screening studies under
# dicom_dir in place of its sample JPEG files. See docs/README.md.
dicom_dir: dicom
labels_table: null # for calibrating: an id and a grade from a to d for each study

policy: $str(shipped_folder('bundles') / 'breast_density/policy.yaml')
conformal_imports: [$from monai_conformal.pipeline import shipped_folder]
# The zoo's dataset would hold every study in memory.
dataset:
  _target_: Dataset
  data: $@conformal.cases(@dicom_dir, @labels_table)
  transform: $@conformal.transform
dataloader::batch_size: 1 # as in `report` and `serve`, so that the logits are the same to the last digit
