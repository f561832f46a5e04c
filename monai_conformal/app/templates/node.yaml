# A DICOM node. Try it with `monai-conformal check --config node.yaml`, and start it with serve.
# Paths are relative to this file.

listen:
  ae_title: CONFORMAL
  host: 127.0.0.1  # only this machine can send; for others give its address, and list them under callers
  port: 11112
#callers: [PACS]   # the AE titles that may send

storage: node-data  # images, reports and the ledger: patients' data
quiet_seconds: 5    # a study is complete when nothing came for this long

#web: {users: users.yaml}  # the dashboard, on 127.0.0.1:8080; make the file with `monai-conformal user add`

monitoring:
  label_share: 0.05  # of the studies, drawn at random for a reader to label
  suspend: true      # a drift alarm stops a group's rule-outs and drafts until it is recalibrated

models:
  - bundle: $bundle
    $calibration
#    select: {modality: $modality}  # in place of the selection of the bundle or the policy

# Where reports are sent. Without a destination they are only kept in the storage.
destinations:$destination
#  - {ae_title: PACS, host: 127.0.0.1, port: 4242}
#  - {url: "https://pacs.example.org/dicom-web"}
