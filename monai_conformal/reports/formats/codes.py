"""The coded concepts of our reports. Tests check the public ones against pydicom's dictionaries."""

from pydicom.sr.coding import Code

from monai_conformal.reports.text import CONFIDENCE_WORDS

CONCEPT_SCHEME = "99MONAICONF"
NAME_SCHEME = "99MONAICONFNAME"  # classes, findings and quantities that the policy gives no code

TITLE = Code("126000", "DCM", "Imaging Measurement Report")
LANGUAGE = Code("121049", "DCM", "Language of Content Item and Descendants")
ENGLISH = Code("en", "RFC5646", "English")
OBSERVER_TYPE = Code("121005", "DCM", "Observer Type")
DEVICE = Code("121007", "DCM", "Device")
DEVICE_UID = Code("121012", "DCM", "Device Observer UID")
DEVICE_NAME = Code("121013", "DCM", "Device Observer Name")
PROCEDURE = Code("121058", "DCM", "Procedure reported")
IMAGING_PROCEDURE = Code("363679005", "SCT", "Imaging procedure")
IMAGE_LIBRARY = Code("111028", "DCM", "Image Library")
IMAGE_LIBRARY_GROUP = Code("126200", "DCM", "Image Library Group")
MEASUREMENTS = Code("126010", "DCM", "Imaging Measurements")
MEASUREMENT_GROUP = Code("125007", "DCM", "Measurement Group")
EVALUATIONS = Code("C0034375", "UMLS", "Qualitative Evaluations")
ALGORITHM_NAME = Code("111001", "DCM", "Algorithm Name")
ALGORITHM_VERSION = Code("111003", "DCM", "Algorithm Version")
ALGORITHM_PARAMETERS = Code("111002", "DCM", "Algorithm Parameters")
TRACKING_ID = Code("112039", "DCM", "Tracking Identifier")
TRACKING_UID = Code("112040", "DCM", "Tracking Unique Identifier")
FINDING = Code("121071", "DCM", "Finding")
PRESENCE = Code("121052", "DCM", "Presence of property")
SOURCE = Code("121112", "DCM", "Source of Measurement")
IMPRESSION = Code("121073", "DCM", "Impression")
COMMENT = Code("121106", "DCM", "Comment")
PROCESSING_EQUIPMENT = Code("109102", "DCM", "Processing Equipment")
REPLACED_REPORT = Code("121360", "DCM", "Replaced report")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")
SEGMENTATION = Code("113076", "DCM", "Segmentation")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
TISSUE = Code("85756007", "SCT", "Tissue")
SEGMENT = Code("121191", "DCM", "Referenced Segment")
SEGMENTED_IMAGE = Code("121233", "DCM", "Source image for segmentation")
SEGMENTED_SERIES = Code("121232", "DCM", "Source series for segmentation")
VOLUME = Code("118565006", "SCT", "Volume")
AREA = Code("42798000", "SCT", "Area")

SET_MEMBER = Code("SET_MEMBER", CONCEPT_SCHEME, "Remains possible")
# The standard's nearest concepts (CID 225) are distances from the value, and an estimate can lie outside its interval.
LOWER_BOUND = Code("LOWER_BOUND", CONCEPT_SCHEME, "Lower bound of the prediction interval")
UPPER_BOUND = Code("UPPER_BOUND", CONCEPT_SCHEME, "Upper bound of the prediction interval")
ACCEPTED = Code("ACCEPTED", CONCEPT_SCHEME, "Mask accepted without correction")
NAME = Code("NAME", CONCEPT_SCHEME, "Name in the policy")
CONFIDENCE = Code("CONFIDENCE", CONCEPT_SCHEME, "Confidence")
SOURCE_UID = Code("SOURCE_UID", CONCEPT_SCHEME, "Source image, whose UID is not valid")
GROUP_ATTRIBUTE = Code("GROUP_ATTRIBUTE", CONCEPT_SCHEME, "Grouped by")
GROUP_VALUE = Code("GROUP_VALUE", CONCEPT_SCHEME, "Group")
PROMISE = Code("PROMISE", CONCEPT_SCHEME, "Promise")
NOTICE = Code("NOTICE", CONCEPT_SCHEME, "Notice")
DRAFT = Code("DRAFT", CONCEPT_SCHEME, "Draft report, machine-written and unverified")
DRAFT_STATUS = Code("DRAFT_STATUS", CONCEPT_SCHEME, "About the draft")
DRAFT_PROMISE = Code("DRAFT_PROMISE", CONCEPT_SCHEME, "Promise for the draft")
VERIFIED_TEXT = Code("VERIFIED_TEXT", CONCEPT_SCHEME, "Report text, verified")

STATES = {
    "ruled_in": Code("52101004", "SCT", "Present"),
    "ruled_out": Code("272519000", "SCT", "Absent"),
    "undetermined": Code("373068000", "SCT", "Undetermined"),
}
ANSWERS = {True: Code("373066001", "SCT", "Yes"), False: Code("373067005", "SCT", "No")}
CONFIDENCES = {name: Code(name.upper(), CONCEPT_SCHEME, words) for name, words in CONFIDENCE_WORDS.items()}
