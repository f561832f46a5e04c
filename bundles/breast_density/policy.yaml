# For the MONAI model zoo's breast_density_classification.
task: ordinal
method: gaps
alpha: 0.1
groups:
  - attribute: ethnicity
classes:
  - name: a
    title: a (almost entirely fatty)
    code: {scheme: SCT, value: "129716005", meaning: Almost entirely fat}
  - name: b
    title: b (scattered fibroglandular density)
    code: {scheme: SCT, value: "129717001", meaning: Scattered fibroglandular densities}
  - name: c
    title: c (heterogeneously dense)
    code: {scheme: SCT, value: "129718006", meaning: Heterogeneously dense}
  - name: d
    title: d (extremely dense)
    code: {scheme: SCT, value: "129719003", meaning: Extremely dense}
findings:
  extremely_dense:
    title: Extremely dense
    classes: [d]
    code: {scheme: SCT, value: "129719003", meaning: Extremely dense}
    miss_rate: 0.05
    false_alarm_rate: 0.05
model:
  loader: rgb # it was written for JPEG with three equal channels
  outputs: logits # its sigmoids are postprocessing
  selection:
    modality: MG
    presentation_intent: FOR PRESENTATION
    attributes: # digital mammography, computed radiography and secondary capture; no tomosynthesis
      SOPClassUID: [1.2.840.10008.5.1.4.1.1.1.2, 1.2.840.10008.5.1.4.1.1.1, 1.2.840.10008.5.1.4.1.1.7]
    allow_missing: presentation_intent
  input: # without this and combine_views, each image is a case, and a study's set is the union of theirs
    kind: views
    views:
      - {name: L CC, laterality: L, view: CC}
      - {name: R CC, laterality: R, view: CC}
      - {name: L MLO, laterality: L, view: MLO}
      - {name: R MLO, laterality: R, view: MLO}
  combine_views: mean
  notice: Research model, not for patient care.
