# After calibrate.yaml or predict.yaml: take the DICOM files under dicom_dir in place of the bundle's own data.
dicom_dir: dicom
labels_table: null # for calibrating; as --labels of infer

dataset::data: $@conformal.cases(@dicom_dir, @labels_table)
finalize: [] # it would close the bundle's own list of cases
