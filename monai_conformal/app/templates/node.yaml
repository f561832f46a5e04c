# This file configures a DICOM node. Test it with `monai-conformal check --config node.yaml`, and start the node with
# `monai-conformal serve --config node.yaml`.
# Paths are relative to this file.

listen:
  ae_title: CONFORMAL
  host: 127.0.0.1  # only this machine can send. To admit others, give its network address and set callers
  port: 11112
#callers: [PACS]   # the AE titles that may send

storage: node-data  # this folder holds the images, the reports and the ledger, which are patient data
quiet_seconds: 5    # a study counts as complete when no image has arrived for this long

#web: {users: users.yaml}  # serves the dashboard on 127.0.0.1:8080. Create the file with `monai-conformal user add`

monitoring:
  label_share: 0.05  # this share of the studies is sampled at random for labelling
  suspend: true      # a drift alarm stops a group's rule-outs and drafts until it is recalibrated

models:
  - bundle: $bundle
    $calibration
#    select: {modality: $modality}  # narrows the image selection of the bundle or the policy

# Reports are sent to these destinations. Without any, they are only kept in the storage.
destinations:$destination
#  - {ae_title: PACS, host: 127.0.0.1, port: 4242}
#  - {url: "https://pacs.example.org/dicom-web"}
