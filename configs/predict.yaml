# Decide on a bundle's own dataset: decisions.jsonl, and for DICOM a report per study.
#   python -m monai.bundle run --bundle_root B --meta_file B/configs/metadata.json \
#     --config_file "['B/configs/inference.json','predict.yaml']" --calibration calibration.json
calibration: calibration.json
conformal_dir: conformal

conformal:
  _target_: monai_conformal.pipeline.Overlay
  bundle_root: "@bundle_root"
  preprocessing: "@preprocessing"
  calibration: "@calibration"
dataset::transform: $@conformal.transform
run: ["$@conformal.predict(@evaluator, @conformal_dir)"]
