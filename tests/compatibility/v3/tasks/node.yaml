listen: {port: 0}
storage: storage
quiet_seconds: 1
retention: {days: forever}
monitoring: {label_share: 100%}
web: {users: ../users.yaml, port: 0}
models:
  - {name: findings, bundle: ../bundle, calibration: findings.json}
  - {name: regression, bundle: regression, calibration: regression.json}
  - {name: segmentation, bundle: segmentation, calibration: segmentation.json}
  - {name: writer, drafter: writer, gate: writer.json}
