# Calibrate a bundle on its own dataset, whose cases need a label or a mask's file. Put it after the bundle's config:
#   python -m monai.bundle run --bundle_root B --meta_file B/configs/metadata.json \
#     --config_file "['B/configs/inference.json','calibrate.yaml']" --policy policy.yaml
policy: policy.yaml
calibration: calibration.json
label_key: label

conformal:
  _target_: monai_conformal.pipeline.Overlay
  bundle_root: "@bundle_root"
  preprocessing: "@preprocessing"
  policy: "@policy"
  calibration: "@calibration"
dataset::transform: $@conformal.transform
run: ["$@conformal.calibrate(@evaluator, @label_key)"]
