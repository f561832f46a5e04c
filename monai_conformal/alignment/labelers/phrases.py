"""The words that the rule labeler knows. Every pattern matches whole words, and looks a bounded way ahead."""

_HEART = r"heart|cardiac(?: silhouette| shadow| contours?| size| outline)?|cardiothoracic ratio"
_MEDIASTINUM = r"mediastinum|(?:cardio ?)?mediastinal (?:silhouettes?|contours?|shadow|width)|cardiomediastinum"
_BIG = r"enlarged|enlargement|enlarging|large|widened|widening|wide|prominent|prominence|increased|dilated|borderline"
_LINK = (
    r"(?:(?:is|are|was|has|the|of|in|size|sized|silhouette|appears?|remains?|again|still|now|to|be|stable|stably"
    r"|unchanged|and|but|mild|moderate|\w+ly|somewhat|borderline|xxxx|not|no|longer|may|likely|at|least|very|:|,) ){0,6}"
)
_VESSELS = r"(?:vascular|venous|pulmonary|interstitial|hilar|perihilar)"

# Where two patterns begin at one word, the earlier wins. None: it only looks like a finding.
FINDINGS: list[tuple[str | None, str]] = [
    (None, r"(?:pericardial|joint) effusions?|(?:soft tissue|subcutaneous|wall) o?edema|mass effect|body mass"),
    (None, r"(?:pleural|fracture|suture|staple|skin fold) lines?|in line|(?:bone|bony|mineral) density"),
    ("Edema", r"(?:kerley(?: b)?|septal) lines|heart failure|cardiac failure|chf|(?:fluid|volume) overload"),
    ("Edema", rf"o?edema(?:tous)?|(?:{_VESSELS} )?congestion|vascular (?:prominence|engorgement|redistribution)"),
    ("Cardiomegaly", rf"cardiomegaly|(?:{_HEART}) {_LINK}(?:{_BIG})(?! (?:\w+ ){{0,2}}(?:effusion|pneumothorax))"),
    ("Cardiomegaly", rf"(?:{_BIG}) (?:(?:of|the|in|size) ){{0,4}}(?:{_HEART})"),
    ("Enlarged Cardiomediastinum", rf"(?:{_MEDIASTINUM}) {_LINK}(?:{_BIG})|mediastinal (?:widening|enlargement)"),
    ("Enlarged Cardiomediastinum", rf"(?:{_BIG}) (?:(?:of|the|upper|superior) ){{0,3}}(?:{_MEDIASTINUM})"),
    ("Pneumothorax", r"(?:hydro|ha?emo|pyo)?pneumothora\w+|ptx|pleural (?:air|gas)|(?:air|gas) in the (?:\w+ )?pleural"),
    ("Pleural Effusion", r"effusions?|(?:pleural|subpulmonic) (?:fluid|collections?)|(?:hydro|ha?emo|chylo)thorax"),
    ("Pleural Effusion", r"empyema|fluid (?:in|within|along) the (?:\w+ ){0,2}(?:fissures?|pleural)"),
    ("Pleural Other", r"(?:pleural|fissural) (?:parenchymal )?(?:thickening|scar\w*|plaques?)|fibrothorax|fibrosis"),
    ("Consolidation", r"consolidat\w+"),
    ("Pneumonia", r"(?:broncho)?pneumonias?|pna|infections?|infectious"),
    ("Atelectasis", r"atelecta\w+|collapsed?"),
    ("Lung Lesion", r"nodular (?:opacit\w+|densit\w+)|nodules?|mass(?:es)?|tumou?rs?|neoplasms?|carcinoma|metasta\w+"),
    ("Lung Lesion", r"(?:cavitary|cavitating|lung|pulmonary|spiculated) lesions?"),
    ("Lung Opacity", r"opaci\w+|infiltrat\w+|air ?space (?:disease|process)|scar(?:s|ring)?|densit(?:y|ies)|haziness"),
    ("Lung Opacity", r"(?:interstitial|reticular) (?:markings|prominence|pattern|changes|(?:lung )?disease)|shadowing"),
    ("Fracture", r"fractur\w+|fx"),
    ("Support Devices", r"tubes?|catheters?|picc|ett|ngt|cvc|lines?|pacemaker|pacer|a?icd|defibrillator|drains?"),
    ("Support Devices", r"port|portacath|mediport|stents?|tracheostomy|devices?|swan ganz|pump|iabp|lvad|cannula\w*"),
]

_SEEN = r"(?:seen|identified|visuali[sz]ed|visible|present|evident|apparent|appreciated|demonstrated|detected|noted)"
_CHANGE = (
    r"(?:chang|increas|decreas|improv|worsen|progress|reduc|enlargement of|growth|differen|resol|clearing|larger|smaller"
    r"|bigger|better|worse|remov|evacuat|drained|re ?expan|doubt)\w*"
)
_ADVERBS = r"(?:(?:\w+ly|been|be|yet|now|well|quite) ){0,3}"

# What each kind of cue does is in rules.py. Here too the earlier pattern wins.
CUES: list[tuple[str, str]] = [
    ("maybe_either", rf"(?:not|cannot|difficult to|unable to) {_ADVERBS}(?:exclud\w+|rule out|ruled out)"),
    ("still", rf"(?:no|not|without) (?:(?:\w+ly|significant|substantial|appreciable|interval|relevant|definite|further"
              rf"|evidence|of|major|obvious|complete|been|yet|new|or|real) ){{0,4}}{_CHANGE}(?! (?:\w+ )?opacit)"),
    ("still", r"(?:partial\w*|partly|near|nearly|almost|incomplete\w*|largely|mostly|slight|some) "
              r"(?:(?:complete\w*|interval|entirely|total) ){0,2}(?:resol|clear|remov)\w+|not only"),
    ("gone", rf"(?:not|no longer) {_ADVERBS}{_SEEN}(?! (?:\w+ ){{0,3}}(?:prior|previous\w*|before|earlier))"),
    ("gone", r"resolved|cleared|removed|absent|ruled out|excluded|discontinued|disappeared|: (?:none|no|negative)$|removal$"),
    ("ended", r"(?:resolution|removal|clearing|clearance) of"),
    ("no", r"no|not|without|neither|(?:negative|free|clear) (?:of|for)|absence of|nil"),
    ("implies", r"to (?:suggest|indicate)|(?:suggest\w+|indicative|suspicious|concerning|worrisome)(?: of| for)?"),
    ("implies", r"(?:consistent|compatible|in keeping) with"),
    ("maybe_either", r"(?:is|are) (?:\w+ly )?(?:possible|suspected|questioned|unlikely)|(?:may|might|could) be present"),
    ("either", r"versus|vs"),
    ("maybe", r"may|might|could|possibl[ey]|question\w*|equivocal|suspect\w*|suspicion|perhaps|query|\?|differential"),
    ("maybe", r"rule out|r / o|(?:evaluate|evaluation|assess|correlate|concern) for|exclude|if"),
    ("or", r"and / or|or|nor|/"),
    ("and", r",|and"),
    ("of", r"(?:evidence|signs?|areas?|foci|focus|findings?|features?|suggestion|appearance|the presence|development) of"),
    ("verb", r"is|are|was|were|has|have|had|appears?"),
    ("stop", r"but|however|although|though|yet|except|apart|aside|besides|other than|despite|whereas|while|which|there"),
    ("stop", r"shows?|showing|demonstrates?|reveals?|only|just|because|:|-"),
    ("link", r"with|after|following|since|post|due|from|by|causing|given|now"),
    ("place", r"the|this|of|in|on|at|to|within|around|along|over|overlying"),
    ("stays", r"persists?|remains?|unchanged|stable|again|still|larger|smaller|worse|present|increasing|enlarging"),
    ("detail", r"small|tiny|trace|minimal|mild|moderate|massive|persistent|known|an?|\d+"),
    ("side", r"large|left|right|bilateral|bibasilar|apical|new|tension|residual|recurrent"),
]
